"""The wording of notifications, and how each service is made to show a quotation as plain text."""

import hashlib
import re
import secrets
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from afterpod.causes import blame_text
from afterpod.history.messages import plural
from afterpod.query.model import is_explained_by_log
from afterpod.records import Outcome, Stuck, kind_of
from afterpod.runtime import times
from afterpod.runtime.terminal_text import without_escapes

# Each state with Apprise's type of message.
STATES = {"failed": "failure", "stuck": "warning", "succeeded": "success", "cancelled": "info"}
# Two quotations and the rest then fit the smallest limit, Teams' 1,000 characters.
QUOTE_CHARACTERS = 350
NAME_CHARACTERS = 100

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_./-]")
# What starts a mention or a link in Slack, Mattermost, Teams or Discord, ends a code block, or is
# a date function in a Teams card. A zero-width space after it leaves the text looking the same.
_ACTIVE = re.compile(r"@(?=\S)|<(?=[!@#]|/?at>|\w+:[^:]|[^<|]*\|)|`(?=`)|\{(?=\{)", re.IGNORECASE)


class Notice(NamedTuple):
    """A message. Only `quotes` may hold text that a pod or its owner chose freely."""

    level: str
    title: str
    facts: Sequence[str]
    quotes: Sequence[str] = ()
    command: str = ""
    record: Mapping[str, object] = {}  # what a webhook gets in place of the words
    link: str = ""


class Style(NamedTuple):
    format: str = "text"  # as declared to Apprise, which converts it for the service
    separator: str = "\n"
    has_mentions: bool = True

    def body(self, notice: Notice) -> str:
        quotes = [_one_line(quote) for quote in notice.quotes]
        if self.has_mentions:
            quotes = [_ACTIVE.sub("\\g<0>\u200b", quote) for quote in quotes]
        command = notice.command
        if self.format == "markdown":
            quotes = ["```", *quotes, "```"] if quotes else []
            command = command and f"`{command}`"
        more = [f"More: {command}"] if command else []
        return self.separator.join([*notice.facts, *quotes, *more, *filter(None, [notice.link])])


# By Apprise's class. For a plain-text body it escapes HTML and Markdown where it knows the service
# to render them, but it sends Mattermost and Discord the text as it is, and leaves `*` and `_`
# active for Slack. Those get a code block. Teams' cards have none, and break at a blank line.
_STYLES = {
    "NotifySlack": Style("markdown"),
    "NotifyMattermost": Style("markdown"),
    "NotifyDiscord": Style("markdown"),
    "NotifyWorkflows": Style(separator="\n\n"),
    "NotifyEmail": Style(has_mentions=False),
}


def style_of(apprise_class: str) -> Style:
    return _STYLES.get(apprise_class, Style())


def _one_line(text: str) -> str:
    printable = (c if c.isprintable() else " " for c in without_escapes(text[:10_000]))
    line = "".join(printable).strip()
    return line if len(line) <= QUOTE_CHARACTERS else f"{line[: QUOTE_CHARACTERS - 1]}…"


def _name(text: str) -> str:
    """A workload's name can come from an annotation, which can hold anything."""
    return _NOT_IN_A_NAME.sub("?", text[:NAME_CHARACTERS])


def state_of(record: Outcome | Stuck) -> str:
    if isinstance(record, Stuck):
        return "stuck"
    if record.cause == "succeeded":
        return "succeeded"
    return "cancelled" if record.cancelled else "failed"


def cause_of(record: Outcome | Stuck) -> str:
    return record.trouble if isinstance(record, Stuck) else record.cause


def error_of(record: Outcome | Stuck) -> dict[str, object]:
    """The record's diagnosis, unless its cause says more, as an eviction does."""
    cause = record.trouble if isinstance(record, Stuck) else record.cause
    return (record.diagnosis if is_explained_by_log(cause) else None) or {}


def target_of(record: Outcome | Stuck) -> str:
    return _name(record.workload or f"pod/{record.pod}")


def why_command(program: str, namespace: str, target: str) -> str:
    return f"{program} {shlex.join(['why', target, '-n', namespace])}"


def page_link(page: str, namespace: str, record: Outcome | Stuck | None) -> str:
    """Link to the record's own run, since its name may be reused, or else to the failures."""
    if not record:
        return f"{page.rstrip('/')}/?{urlencode({'namespace': namespace})}"
    run = _name((record.workload_uid if record.workload else record.uid) or "")
    query = {"target": target_of(record), "namespace": namespace, "run": run}
    return f"{page.rstrip('/')}/why?{urlencode(query, safe='/')}"


def _verb(state: str, count: int = 1) -> str:
    be = {"stuck": ("is ", "are "), "cancelled": ("was ", "were ")}.get(state, ("", ""))
    return be[count > 1] + state


def notice_of(record: Outcome | Stuck, program: str, with_logs: bool) -> Notice:
    """Word one record. Its `message` counts as log text: it can quote a termination message."""
    state, target, namespace = state_of(record), target_of(record), _name(record.namespace)
    title = f"{target} {_verb(state)} in {namespace}"
    cluster = f", cluster {_name(record.cluster)}" if record.cluster else ""
    code = f", exit code {record.exit_code}" if record.exit_code else ""
    facts = [f"{target} in namespace {namespace}{cluster}: {cause_of(record)}{code}"]
    if isinstance(record, Stuck):
        lasted = times.duration_text(times.seconds_between(record.since, record.time))
        pods = f", with {plural(record.stuck_pods, 'pod')}" if record.stuck_pods > 1 else ""
        facts.append(f"Stuck for {lasted}{pods}")
    else:
        lasted = times.duration_text(max(times.seconds_between(record.started, record.ended), 0))
        facts.append(f"Ended at {record.ended[:19]}Z, after {lasted}")
        if sum(record.pod_counts.values()) > 1:
            counts = (f"{n} {_name(cause)}" for cause, n in record.pod_counts.items())
            facts.append(f"Pods: {', '.join(counts)}")
    if state in ("failed", "stuck"):
        title += f": {cause_of(record)}"
        facts += [blame_text(record.blame, record.retryable)] if record.blame else []
        if record.blame in ("workload", "cluster"):
            title += f" (blame: {record.blame}{', retryable' if record.retryable else ''})"
    line = str((record.diagnosis or {}).get("line", ""))
    quotes = [line, record.message] if error_of(record) else [record.message, line]
    return Notice(
        STATES[state],
        title,
        facts,
        list(filter(None, quotes)) if with_logs else [],
        why_command(program, namespace, target),
        _posted(record, with_logs),
    )


def _posted(record: Outcome | Stuck, with_logs: bool) -> dict[str, object]:
    """The `id` is the same for each try, and for each writer that saw the same ending."""
    identity = record.kind, record.cluster, record.namespace, kind_of(record).identity(record)
    if not with_logs:
        record = msgspec.structs.replace(record, message="", diagnosis=None)
    digest = hashlib.sha256(msgspec.json.encode(identity)).hexdigest()
    return {"id": digest[:32], **msgspec.to_builtins(record)}


def summary_of(
    state: str,
    causes: dict[str, int],
    examples: Sequence[tuple[str, str]],
    reason: str,
    program: str,
) -> Notice:
    """Word the records that were held back. `examples` are namespaces with targets."""
    count = sum(causes.values())
    title = f"{plural(count, 'more workload')} {_verb(state, count)}{reason}"
    names = [f"{target} in {namespace}" for namespace, target in examples]
    rest = f", and {count - len(names)} more" if count > len(names) else ""
    by_cause = ", ".join(f"{n} {cause}" for cause, n in causes.items())
    facts = [f"{title}: {by_cause}", ", ".join(names) + rest]
    return Notice(STATES[state], title, facts, command=why_command(program, *examples[0]))


def trial_notice() -> Notice:
    title = "Test message from afterpod"
    record = {"id": secrets.token_hex(16), "time": times.now(), "kind": "test", "message": title}
    return Notice("info", title, ["Its notifications will arrive here."], record=record)
