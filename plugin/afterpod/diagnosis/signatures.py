"""A short name for an error that stays the same whatever its numbers, ids, addresses and times."""

import hashlib

from afterpod.diagnosis.lazy_pattern import LazyPattern

# Later sentences hold advice and details that come and go, as in CUDA's out-of-memory error.
_SENTENCES = 2

# Applied in order, to text in lower case.
_VARIABLE_PARTS = (
    (LazyPattern(r"^(?:\S{1,200}?:\d++:in [`'][^']*+': |e {3,}+|caused by: )"), ""),
    (LazyPattern(r"/tmp/[\w.-]++|\btmp\w{6,8}\b"), "#"),
    # The random end of a pod's name, in Kubernetes' alphabet without vowels.
    (LazyPattern(r"-[b-df-hj-np-tv-xz24-9]{5}\b"), "-#"),
    (LazyPattern(r"\b[\da-f]{8}(?:-[\w#]{4}){3}-[\da-f]{12}\b"), "#"),
    (LazyPattern(r"\[?(?<![\w:])(?:[\da-f]{0,4}+:){2,7}[\da-f]{1,4}\b\]?"), "#"),
    (
        LazyPattern(
            r"\b0x[\da-f]++|(?<![a-z\d])(?:(?=[a-f]*+\d)[\da-f]{6,}+|[a-f]{7,}+)(?![a-z\d])"
        ),
        "#",
    ),
    (LazyPattern(r"(?<![a-z\d])(?=(?:[a-z]*+\d++){2})[a-z\d]{8,}+"), "#"),
    (
        LazyPattern(
            r"\b(?:mon|tue|wed|thu|fri|sat|sun|jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov"
            r"|dec),? (?=\w{3} ++\d| ?\d)"
        ),
        "",
    ),
    (LazyPattern(r"-?\d++(?:\.\d++)?(?:e[-+]?\d++)?(?: ?(?:[kmgt]i?b|bytes|[mnµ]?s)\b)?"), "#"),
    (LazyPattern(r"#(?>(?:[ ,.:/tz+-]{0,2}#)+)"), "#"),
    (LazyPattern(r"\s++"), " "),
)
# A status says which error it is, and is no mere number.
_STATUS = LazyPattern(r"(?:http(?: error)?|status(?: code)?|returned error)[ :=]++([45]\d\d)\b")


def signature_of(message: str, frame: str = "") -> str:
    """Hash the message's constant words. `frame` tells apart errors that have no message."""
    text = f"{message.strip(' |')} {frame}".strip().lower()
    status = _STATUS.search(text)
    for pattern, replacement in _VARIABLE_PARTS:
        text = pattern.sub(replacement, text)
    constant = ". ".join(text.split(". ")[:_SENTENCES]) + (status[1] if status else "")
    return hashlib.sha256(constant.encode(errors="replace")).hexdigest()[:12]
