r"""Python before 3.11.5, such as Debian 12's, can end a possessive repeat of a group in mid-group.

https://github.com/python/cpython/issues/106052. Write `(?>(?:ab)*)` for `(?:ab)*+`.
"""

import re

from support import REPO

POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{[\d,]+\})\+")


def test_no_group_is_repeated_possessively():
    found = [
        f"{path.name}:{number}"
        for path in (REPO / "plugin").rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if POSSESSIVE_GROUP.search(line)
    ]
    assert found == []
