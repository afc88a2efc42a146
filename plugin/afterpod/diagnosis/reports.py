"""An error report: the rows in which a program told of one error, and how much they prove."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from afterpod.diagnosis.window import Row


class Strength(IntEnum):
    """How surely the form of a report shows that the error ended the program."""

    HINT = 1  # only its words suggest an error
    LOGGED = 2  # a logger's ERROR level
    REPORTED = 3  # a tool's own error format, or a logger's FATAL level
    TRACE = 4  # a stack trace that the program caught and printed
    CRASH = 5  # what a runtime prints as a process or thread dies


class Role(Enum):
    """What the words of a report contribute."""

    CAUSE = auto()
    SYMPTOM = auto()  # a timeout or a closed pipe: an earlier error may explain it
    PEER = auto()  # another process of the job died or went silent
    WRAPPER = auto()  # names the step that failed, but not why
    TALLY = auto()  # sums up a build or a test run, whose errors may lie far above
    STEP = auto()  # a CI runner's word that a command failed; never quoted
    LAUNCHER = auto()  # a child failed, perhaps long before; never quoted
    FALLOUT = auto()  # follows from the error just above it; never quoted
    EXIT = auto()  # says only that the program failed; never quoted


SUMMARIES = {Role.WRAPPER, Role.TALLY, Role.STEP, Role.LAUNCHER, Role.FALLOUT, Role.EXIT}


class Check(IntEnum):
    """How much a report says of a failed test or a fault in the code. Later output undoes none."""

    LOCATED = 1  # a remark on a place in a file, as linters make
    NAMED = 2  # the name of a failed test
    STATED = 3  # a compile error, or a failed test's message


@dataclass(slots=True, eq=False)
class Report:
    quoted: Row
    rows: list[Row]  # all that belong to it, in order
    strength: Strength
    role: Role = Role.CAUSE
    certain: bool = False  # nothing but a dying process prints this
    background: bool = False  # a thread, task or child died, and the program may have gone on
    check: Check | None = None
    teardown: bool = False  # raised while the program was already exiting
    introduction: Row | None = None  # the log line with which the program printed a trace
    script: str = ""  # the program whose top level a traceback starts at
    frame: str = ""  # where it was raised, for an error with no message
