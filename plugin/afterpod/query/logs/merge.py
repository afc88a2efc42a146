from afterpod.query.logs.reader import in_order as in_order
from afterpod.query.logs.selection import DuplicateFilter as DuplicateFilter
from afterpod.query.logs.selection import Selection as Selection
from afterpod.query.logs.tails import last_lines as last_lines
