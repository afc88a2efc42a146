"""A candidate: the rows in which a program told of one error, and what their form shows."""

from dataclasses import dataclass
from enum import Flag, IntEnum, auto

from afterpod.diagnosis.window import LogRow


class Strength(IntEnum):
    """How surely the form of a candidate shows that the error ended the program."""

    NEUTRAL = auto()  # a last sentence with no error word, as `sys.exit("...")` prints it
    HINT = auto()  # only its words suggest an error
    LOGGED = auto()  # a logger's ERROR level
    REPORTED = auto()  # a tool's own error format, or a logger's FATAL level
    TRACE = auto()  # a stack trace that the program caught and printed
    CRASH = auto()  # what a runtime prints as a process or thread dies


class Role(Flag):
    """What the words of a candidate contribute. Of several that fit, the first is used."""

    VERDICT = auto()  # a runner or an orchestrator declares that the job failed
    PEER = auto()  # another process of the job died or went silent
    LAUNCHER = auto()  # a child failed, perhaps long before
    FALLOUT = auto()  # follows from the error just above it
    SIGNAL = auto()  # the program was told to stop
    EXIT = auto()  # says only that the program failed
    BUILD_FAILED = auto()  # says only that a build failed, whose errors may lie far above
    COUNT = auto()  # the same, but counts or names what failed
    WRAPPER = auto()  # names the child or step that failed, but not why
    SYMPTOM = auto()  # a timeout or a closed pipe, which an earlier error may explain
    CAUSE = auto()

    TALLY = BUILD_FAILED | COUNT
    EMPTY = VERDICT | LAUNCHER | FALLOUT | EXIT | BUILD_FAILED
    SUMMARY = EMPTY | COUNT | WRAPPER


class Check(IntEnum):
    """How much a candidate says of a failed test or a fault in the code."""

    NONE = 0
    LOCATED = 1  # a remark on a place in a file, as linters make
    NAMED = 2  # the name of a failed test
    STATED = 3  # a compile error, or a failed test's message


@dataclass(slots=True, eq=False)
class Candidate:
    quoted: LogRow
    rows: list[LogRow]  # all that belong to it, in order
    strength: Strength
    role: Role = Role.CAUSE
    check: Check = Check.NONE
    certain: bool = False  # only a failing program prints this
    background: bool = False  # a thread, task or child died, and the program may have gone on
    teardown: bool = False  # raised while the program was already exiting
    introduction: LogRow | None = None  # the log line with which the program printed a trace
    script: str = ""  # the program whose top level a traceback starts at
    frame: str = ""  # where it was raised, for an error with no message

    @property
    def start(self) -> int:
        return self.rows[0].index

    @property
    def end(self) -> int:
        return self.rows[-1].index
