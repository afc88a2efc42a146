"""Removes what a record's free text says about other namespaces, for a reader who is limited.

The rules go by the form of a message, never by which namespaces exist. Otherwise a reader could
write an Event that names a namespace, and see from the masking whether there is one.
"""

import re
from collections.abc import Callable

from msgspec.structs import replace

from afterpod.history.node_events import NOTICES
from afterpod.records import Diagnosis, Event, Log, Pod, Record

MASK = "(hidden)"
WITHHELD = "(the message is hidden, since it can name pods of other namespaces)"

_UID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_NAMESPACE = r"(?P<namespace>[a-z0-9][a-z0-9-]{0,62})"
_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_WORD_START = r"(?<![\w./-])"
# Words that Kubernetes and the kernel join with a slash.
_PAIRS = r"(?:affinity/(?:selector|anti-affinity)|i/o|input/output|read/write|and/or|n/a)\b"

# How kubelet and the runtimes name a pod: name_namespace(uid) or name_namespace_uid.
_KUBELET_NAME = re.compile(rf"(?<![a-z0-9.-]){_NAME}_{_NAMESPACE}(?:\({_UID}\)|_{_UID})")
# How schedulers and the volume controllers name the other party. The first excludes fractions,
# paths, URLs, images with a tag, and resources such as nvidia.com/gpu.
_QUALIFIED_NAMES = (
    re.compile(rf"{_WORD_START}(?!\d+/\d|{_PAIRS}){_NAMESPACE}/{_NAME}(?![\w/@-]|[.:]\w)"),
    re.compile(
        rf"(?:{_WORD_START}[\"'<]?{_NAME}[\"'>]? (?=(?:in|from|of) namespace ))?"
        rf"(?:(?:in|from|of) namespace |[Nn]amespace(?:[:=] ?| (?=[\"'<])))"
        rf"[\"'<]?{_NAMESPACE}[\"'>]?"
    ),
)
_OTHER_DETAILS = re.compile(
    r"\d+(?= pod\(s\) in different namespaces)"  # the attach-detach controller
    r"|(?<=preemptor path: )[^\s;]+"  # Kueue, whose queues are named after teams
)
# The other party's application or queue, in a message about a preemption.
_OTHER_QUEUES = re.compile(
    r"(?<=Preempted by )\S+ from application \S+ in \S+"  # YuniKorn
    r"|(?<=\) in ClusterQueue )[^\s;]+"  # Kueue, to the preemptor
    r"|(?<!\S)\S+ uses <[^>]*> with a quota of .*"  # KAI, for the queues of both
)
_UIDS = re.compile(_UID)

# The fields that say what a record's message is about.
_TOPICS = ("reason", "condition", "state", "cause", "trouble")
# Topics of messages that can concern a second party.
_PREEMPTION = re.compile(r"preempt|reclaim|nominat", re.IGNORECASE)
_PREEMPTION_TEXT = re.compile(r"(?<![\w/.-])(?:preempt|reclaim|nominat)[a-z]*(?![\w/-])", re.I)
_CONTENTION = re.compile(
    r"preempt|reclaim|nominat|evict|schedul|attach|mount|volume|claim|bind|provision|conflict"
    r"|admi[st]|stopped|suspend|pending|queue|node-lost",
    re.IGNORECASE,
)
# Events whose message, as kubelet and the node controller write it, is about the node alone.
_NODE_REASONS = re.compile(
    r"Node(Ready|NotReady|Schedulable|NotSchedulable|AllocatableEnforced|Has\w+)"
    r"|Rebooted|Starting|Shutdown|RegisteredNode|RemovingNode|DeletingNode|EvictionThresholdMet"
)
_CLOUD_NOTICES = {notice.reason for notice in NOTICES if notice.meaning.cause == "node-lost"}
# The driver's line goes on to name the process.
_GPU_ERROR = re.compile(r"\bXid\b(?: \(PCI:[0-9a-fA-F:.]+\))?:? ?\d+")


class Masker:
    """`is_own_uid` says whether an object is in one of the reader's `namespaces`."""

    def __init__(self, namespaces: frozenset[str], is_own_uid: Callable[[str], bool]) -> None:
        self._namespaces = namespaces
        self._is_own_uid = is_own_uid

    def masked(self, record: Record) -> Record:
        if isinstance(record, Event) and record.object.kind == "Node":
            return replace(record, message=self._node_message(record))
        if isinstance(record, Pod):
            return self._masked_status(record)
        if isinstance(record, Diagnosis | Log):  # the container's own words
            return record
        topic = " ".join(filter(None, (getattr(record, name, None) for name in _TOPICS)))
        message = self._text(record.message, topic)
        return record if message == record.message else replace(record, message=message)

    def _node_message(self, event: Event) -> str:
        """Keep only messages that are known to be safe: any agent can write a node's Events."""
        if event.reason in _CLOUD_NOTICES or _NODE_REASONS.fullmatch(event.reason or ""):
            return self._text(event.message, "eviction")
        gpu_error = _GPU_ERROR.search(event.message)
        return f"{gpu_error[0]} {WITHHELD}" if gpu_error else WITHHELD

    def _masked_status(self, pod: Pod) -> Pod:
        quotes = {
            name: text
            for name in ("status_message", "unscheduled_message", "disruption_message")
            if (text := getattr(pod, name))
        }
        if not (quotes or pod.cluster_load or pod.reason or pod.deleting):
            return pod
        quotes["message"] = pod.message
        topic = f"{pod.reason} {pod.unscheduled} {pod.disruption} admission"
        masked = {name: self._text(text, topic) for name, text in quotes.items()}
        return replace(pod, cluster_load=None, **masked)  # the load counts every team's pods

    def _text(self, text: str, topic: str) -> str:
        if "_" in text:
            text = _KUBELET_NAME.sub(self._unless_own, text)
        is_preemption = _PREEMPTION.search(topic) or _PREEMPTION_TEXT.search(text)
        if not (is_preemption or _CONTENTION.search(topic)):
            return text
        for pattern in _QUALIFIED_NAMES:
            text = pattern.sub(self._unless_own, text)
        if is_preemption:
            text = _OTHER_QUEUES.sub(MASK, text)
            text = _UIDS.sub(lambda uid: uid[0] if self._is_own_uid(uid[0]) else MASK, text)
        return _OTHER_DETAILS.sub(MASK, text)

    def _unless_own(self, match: re.Match[str]) -> str:
        return match[0] if match["namespace"] in self._namespaces else MASK
