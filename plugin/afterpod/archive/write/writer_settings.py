"""The settings for writing an archive, and its retention limits."""

import grp
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, Self

from afterpod.archive.layout import HIDDEN, WRITER_NAME
from afterpod.archive.write.seen_chunks import KEY_BYTES, REMEMBERED_CHUNKS
from afterpod.records import CLUSTER
from afterpod.runtime.settings import age_limit, regular_expression, setting, size

IMPORT_WRITER = "import"
LARGEST_FILE_BYTES = 64 << 20
# Whole files expire, so a budget must hold a good number of them.
FILES_PER_BUDGET = 20
SMALLEST_BUDGET = 4 << 20
# A limit that is this very object was not given.
DEFAULT_MAX_AGE, DEFAULT_MAX_SIZE = 90 * 86400.0, 20 << 30


def _writer_name(text: str) -> str:
    if not WRITER_NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a name of lower-case letters, digits and dashes")
    return text


def writer_of_node(node: str) -> str:
    """Name a node's writer. A name that is reserved or had to be changed gets a hash added."""
    name = re.sub(r"[^a-z0-9-]", "-", node.lower())[:80]
    is_usable = name == node and name not in ("main", IMPORT_WRITER, "demo")
    return name if is_usable else f"{name}-{blake2b(node.encode(), digest_size=4).hexdigest()}"


def _group(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else grp.getgrnam(text).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {text!r}") from None


def _pattern(text: str) -> re.Pattern[str]:
    pattern = regular_expression(text)
    if pattern.match(""):
        raise ValueError(f"{text!r} matches empty text, so it would match everywhere")
    return pattern


def _some_age(text: str) -> float:
    if not (age := age_limit(text)):
        raise ValueError(f"{text!r} could mean for ever or not at all: give an age such as 90d")
    return age


def _budget(text: str) -> int:
    if 0 < (budget := size(text)) < SMALLEST_BUDGET:
        raise ValueError(f"{text!r} is too small: give at least 4Mi, or 0 for no limit")
    return budget


@dataclass(frozen=True)
class WriterSettings:
    archive: Path = setting(Path("archive"), "The archive's folder.", "DIR", Path)
    writer: str = setting("main", "This writer's name in file names.", "NAME", _writer_name)
    state_dir: Path | None = setting(None, "Keep the state here, not in the archive.", "DIR", Path)
    group: int | None = setting(None, "The group that may read new folders.", "GROUP", _group)
    redact: tuple[re.Pattern[str], ...] = setting(
        (),
        "Replace what this regular expression matches in log text.",
        "PATTERN",
        _pattern,
        adds_up=True,
    )

    @property
    def state_folder(self) -> Path:
        return (self.state_dir or self.archive / HIDDEN / "state") / self.writer


_GLOB = re.compile(r"[a-z0-9_*?!\[\]-]+")
_RULE_EXAMPLE = "{namespace: ci-*, max-age: 7d, max-size: 1Gi}"
_RULE_KEYS = {"max-age": age_limit, "max-size": _budget, "failed-max-age": _some_age}


@dataclass(frozen=True)
class NamespaceRule:
    """Limits for each namespace that matches a glob. None leaves the general one in force."""

    namespace: str
    max_age: float | None = None
    max_size: float = 0
    failed_max_age: float | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        import yaml  # imported late, so that verbs start quickly

        from afterpod.runtime.yaml_checks import check_size, not_valid

        try:
            check_size(text)
            rule, node = yaml.load(text, yaml.BaseLoader), yaml.compose(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            problem = f"{text!r} is not a rule such as {_RULE_EXAMPLE}"
            raise ValueError(f"{problem}: it is {not_valid(error)}") from None
        is_map = isinstance(rule, dict) and all(isinstance(v, str) for v in rule.values())
        if not is_map or "namespace" not in rule or len(rule) < 2:
            raise ValueError(f"{text!r} is not a rule such as {_RULE_EXAMPLE}")
        if node and len({key.replace("_", "-") for key in rule}) < len(node.value):
            raise ValueError(f"{text!r} gives a key twice")
        if not _GLOB.fullmatch(glob := rule.pop("namespace")):
            raise ValueError(f"{glob!r} is not a namespace, or a glob such as ci-*")
        values = {}
        for key, value in rule.items():
            if not (parse := _RULE_KEYS.get(key.replace("_", "-"))):
                raise ValueError(f"a rule has no key {key!r}: use {', '.join(_RULE_KEYS)}")
            values[key.replace("-", "_")] = parse(value)
        return cls(glob, **values)


class NamespaceLimits(NamedTuple):
    """The limits in force for one namespace. 0 means none."""

    max_age: float
    longest_age: float  # for its Events and endings, and the logs of its failed pods
    max_size: int


@dataclass(frozen=True)
class RetentionSettings:
    max_age: float = setting(
        DEFAULT_MAX_AGE, "Delete older files; 0 keeps them. [default: 90d]", "AGE", age_limit
    )
    failed_max_age: float | None = setting(
        None, "Keep failed pods' logs, and all Events and endings, this long.", "AGE", _some_age
    )
    max_size: int = setting(
        DEFAULT_MAX_SIZE,
        "Size limit for this writer's files; 0 for none. [default: 20Gi]",
        "SIZE",
        _budget,
    )
    min_free: int | None = setting(
        None,
        "Disk space to leave free; 0 for none. [default: 1Gi, or 5% of a small disk]",
        "SIZE",
        size,
    )
    namespace_limits: tuple[NamespaceRule, ...] = setting(
        (),
        f"Limits for each matching namespace, as in {_RULE_EXAMPLE}; the first match counts.",
        "RULE",
        NamespaceRule.parse,
    )
    plain_days: int = setting(
        2, "Days of logs left uncompressed while there is room, today included.", "N", int
    )
    expire_absent_writers: bool = setting(
        False, "Apply --max-age and --min-free to the files of writers that are not running, too."
    )

    def of(self, folder: str) -> NamespaceLimits:
        # The records in `_cluster` explain the pods of every namespace, so no rule applies to it.
        rules = () if folder == CLUSTER else self.namespace_limits
        rule = next((r for r in rules if fnmatchcase(folder, r.namespace)), NamespaceRule(folder))
        age = self.max_age if rule.max_age is None else rule.max_age
        longest = age and max(age, rule.failed_max_age or self.failed_max_age or 0)
        return NamespaceLimits(age, longest, int(rule.max_size))

    @property
    def shortest_age(self) -> float:
        ages = self.max_age, *(rule.max_age for rule in self.namespace_limits)
        return min(filter(None, ages), default=0)

    def file_bytes_in(self, folder: str) -> int:
        own = self.of(folder).max_size if self.namespace_limits else 0
        return min(own // FILES_PER_BUDGET or self.file_bytes, self.file_bytes)

    @property
    def file_bytes(self) -> int:
        # While a file is compressed, its copy takes room out of --min-free.
        within_free = max(self.min_free // 4, 1 << 20) if self.min_free else 0
        limits = self.max_size // FILES_PER_BUDGET, within_free, LARGEST_FILE_BYTES
        return min(filter(None, limits))

    @property
    def remembered_chunks(self) -> int:
        """How many chunk ids fit in 5% of --max-size. In SQLite each takes twice its size."""
        return min(self.max_size // (40 * KEY_BYTES) or REMEMBERED_CHUNKS, REMEMBERED_CHUNKS)
