"""Named facts about each candidate, from its place in the log. `ranking` orders by them."""

from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import or_

from afterpod.diagnosis.candidates import Candidate, Check, Role, Strength
from afterpod.diagnosis.formats import orchestrators, unit_tests
from afterpod.diagnosis.last_words import last_words
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.transcript import Transcript
from afterpod.diagnosis.window import Level, LogRow

# SIGKILL and SIGTERM, which come from outside; and any signal.
KILLED, _SIGNALLED = (137, 143), range(129, 160)
# Each of these costs a pass over the window.
_TRIES = 8
# A program whose thread has died may still empty a queue before it hangs.
_DRAINING_ROWS = 20
# How far above the ending an error may be what it sums up, and how far above an earlier summary.
_SUMMED_UP_ROWS, _ADJACENT_ROWS = 40, 4
# So many rows after a build's last word of failure are other work, and no footer.
_FOOTER_ROWS = 40

_MISSING_MODULE = LazyPattern(r"ModuleNotFoundError: No module named '(\w++)'")
_TOOL = LazyPattern(r"(?!error|fatal)[a-z\d]++: ")
_PIP_ERROR = LazyPattern(r"ERROR: .{0,60}?(?:Package '|requirement |found for )(\w++)")
_OF_CHECKS = words(
    r"tests?\b|specs?\b|examples?\b|pass|\d++ (?:failed|failing)|^fail\s|compil|build"
)


@dataclass(slots=True)
class Features:
    error: Candidate
    # It lies outside the failed step, comes after the verdict, or was raised during exit.
    is_outside: bool = False
    # It is ordinary output: it recurs, a passing test printed it, or it probed for a library.
    is_routine: bool = False
    # The program was killed from outside, and this is no proof that it had failed by then.
    is_overtaken: bool = False
    survived: bool = True  # the program went back to work after it
    is_pointed_at: bool = False  # though it survived, the way in which the log ends refers to it
    failed_check: Check = Check.NONE  # set if the rest of the log agrees that it failed a build
    is_consequence: bool = False  # another candidate explains it
    distance: int = 0  # how much other output came between it and the end

    @property
    def is_summary(self) -> bool:
        return self.error.role in Role.SUMMARY

    @property
    def stands(self) -> bool:
        return not self.survived or self.is_pointed_at or bool(self.failed_check)


def features_of(
    rows: list[LogRow], candidates: list[Candidate], exit_code: int | None
) -> list[Features]:
    start, end = _failed_step(rows, candidates)
    transcript = Transcript(rows[:end], candidates)
    described = [
        Features(each, each.teardown or not start <= each.end < end) for each in candidates
    ]
    live = [each for each in described if not each.is_outside]
    _mark_routine(live, transcript)
    for each in live:
        is_weak = each.error.strength < Strength.TRACE or each.error.role is Role.SIGNAL
        each.is_overtaken = exit_code in KILLED and is_weak
    live = [each for each in live if not (each.is_routine or each.is_overtaken)]
    ending = _mark_survivors(live, transcript)
    if exit_code in KILLED:
        for each in ending:
            each.is_overtaken = each.error.strength is Strength.TRACE and ending[-1].distance > 0
    else:
        _mark_failed_checks(live, ending, transcript)
    _mark_pointed_at(live, ending, transcript)
    if exit_code in _SIGNALLED:  # a thread's death may have left the program hanging
        for last in (each for each in live[-1:] if each.error.background):
            after = transcript.after(last.error, end)
            last.is_pointed_at = not after.recovered and after.steps <= _DRAINING_ROWS
    else:
        said = last_words(transcript, [each.error for each in ending])
        described += (Features(e, survived=e.certain, is_pointed_at=e.certain) for e in said)
    _mark_consequences([each for each in described if each.stands and not each.is_overtaken])
    return described


def _failed_step(rows: list[LogRow], candidates: list[Candidate]) -> tuple[int, int]:
    """Give the rows from the prompt of the step that failed to the first verdict on it."""
    verdicts = [each for each in candidates if each.role is Role.VERDICT]
    if verdicts and candidates[-1].strength is not Strength.CRASH:
        whole = Transcript(rows, candidates)
        later = rows[verdicts[0].end :]
        reprieves = (r.index for r in later if any(w in r.shape for w in orchestrators.REPRIEVES))
        reprieve = max(reprieves, default=-1)
        for verdict in verdicts:
            if verdict.end > reprieve and not whole.has_main_loop(verdict.end):
                return max(_prompt_above(rows[: verdict.end + 1]), reprieve), verdict.end + 1
    for verdict in verdicts:  # the job went on, so it only quoted a runner
        verdict.role = Role.EXIT
    return 0, len(rows)


def _prompt_above(rows: list[LogRow]) -> int:
    """Find the last command that a runner showed. Yarn shows its scripts in the same way."""
    is_github = any("##[" in row.text for row in rows)
    prompt = ("##[group]Run ", "shell: ") if is_github else "$ "  # its script lies between the two
    for row in (row for row in reversed(rows[:-1]) if row.body.startswith(prompt)):
        if not any("yarn run" in above.body for above in rows[max(row.index - 2, 0) : row.index]):
            return row.index
    return 0


def _mark_routine(live: list[Features], transcript: Transcript) -> None:
    tallies = [each.error for each in live if each.error.role in Role.TALLY]
    rows = reversed(transcript.rows)
    clean = next((row.index for row in rows if unit_tests.ends_a_clean_run(row)), 0)
    failed = max((tally.start for tally in tallies if tally.start < clean), default=-1)
    count = next((tally for tally in reversed(tallies) if tally.role is Role.COUNT), None)
    for each in live:
        error, start = each.error, each.error.start
        passed = failed < start < clean and not (error.check or error.certain or error.script)
        # Tests may print a main loop too, and a job may name each failed item as it goes.
        if count and (_counts_checks(count) or error.check is Check.NAMED):
            start = max(start, count.start)
        probed = (error.check or error.role in Role.TALLY) and transcript.has_main_loop(start)
        each.is_routine = bool(passed or probed or transcript.is_routine(error))


def _counts_checks(count: Candidate) -> bool:
    return bool(_OF_CHECKS.search(count.quoted.message.lower()))


def _mark_survivors(live: list[Features], transcript: Transcript) -> list[Features]:
    """Go up from the end for as long as no work lies between errors, and list those in order."""
    ending: list[Features] = []
    end, distance, tries = len(transcript.rows), 0, _TRIES
    least = Strength.NEUTRAL
    for each in reversed(live):
        error = each.error
        each.distance = len(transcript.rows) - error.end
        if not tries or error.strength < least:
            continue
        after = transcript.after(error, end)
        if after.moved_on:
            # Exit hooks log errors of their own, so a stronger form above those is still weighed.
            is_hint = error.strength is Strength.HINT
            least, tries = max(least, Strength.REPORTED if is_hint else Strength.TRACE), tries - 1
            continue
        least, end, distance = Strength.NEUTRAL, min(end, error.start), distance + after.steps
        # A program dies once, so it caught all but the last of its own tracebacks.
        each.survived = any(error.script == later.error.script != "" for later in ending)
        is_lasting = error.certain or error.background or error.script
        each.distance = 0 if ending and is_lasting else distance
        ending.insert(0, each)
    return ending


def _mark_failed_checks(live: list[Features], ending: list[Features], text: Transcript) -> None:
    """A build goes on after a failed check, so what follows one says little."""
    tallied = max((e.error.end for e in live if e.error.role in Role.TALLY), default=-1)
    own = [each.error for each in ending if not each.is_summary]
    announced = len(own) < len(ending)

    def is_confirmed(error: Candidate) -> bool:
        if error.certain or error.start < tallied:
            return True
        if error.check is Check.NAMED:
            return announced and not own
        return announced or (error.check is Check.STATED and any(other.check for other in own))

    said = [each for each in live if each.error.certain or not each.is_summary]
    checks = [e for e in said if e.error.check and e.error.role not in Role.TALLY]
    checks = [each for each in checks if is_confirmed(each.error)]
    if not checks or Role.FALLOUT in _roles(ending):
        return
    last = max(tallied, checks[-1].error.end)
    footer = [row for row in text.between(last, len(text.rows)) if not row.is_indented]
    worked_on = len(footer) > _FOOTER_ROWS and Role.VERDICT not in _roles(ending)
    if worked_on or any(error.start > last and error.strength > Strength.LOGGED for error in own):
        return
    checks.sort(key=lambda each: (each.error.check, each.error.certain), reverse=True)
    standing = [each for each in checks[:_TRIES] if not text.excuses(each.error)]
    for each in standing or [e for e in checks[:1] if e.error.start < tallied]:
        each.failed_check = each.error.check
    if checks[0].failed_check is Check.NAMED:  # the test's own error is the first trace below it
        for each in (each for each in said if each.error.start > checks[0].error.end):
            if each.error.strength >= Strength.TRACE or each.error.check is Check.LOCATED:
                each.failed_check = Check.STATED
                break


def _roles(ending: list[Features]) -> Role:
    return reduce(or_, (each.error.role for each in ending), Role(0))


def _mark_pointed_at(live: list[Features], ending: list[Features], transcript: Transcript) -> None:
    """Mark the earlier errors that a summary or a symptom at the end may refer to."""
    roles, errors = _roles(ending), [each.error for each in ending]
    near = errors[0].rows[0].position - _SUMMED_UP_ROWS if errors else 0
    # Tests log errors and pass, but a job that counts failed items logged those failures.
    counted = any(error.role is Role.COUNT and not _counts_checks(error) for error in errors)
    least = Strength.LOGGED if counted else Strength.CRASH
    # A tool such as tar goes on after an error, and admits it as it exits.
    tools = tuple(m[0] for e in errors if e.role is Role.EXIT and (m := _TOOL.match(e.quoted.body)))
    pointed_at = []
    for each, below in pairwise(live):
        error, summary = each.error, below.error
        # Error words in an indented row are more often the name of a test.
        is_name = error.strength is Strength.HINT and error.quoted.is_indented
        is_relayed = transcript.rows[error.start].level is Level.INFO
        ends_a_step = summary.role in Role.TALLY and summary.start - error.end <= _ADJACENT_ROWS
        summed_up = error.rows[-1].position >= near or ends_a_step or error.strength >= least
        if (each.survived and error.role in Role.CAUSE | Role.SYMPTOM and not is_name) and (
            (roles & (Role.TALLY | Role.VERDICT) and summed_up)
            or (roles & (Role.LAUNCHER | Role.WRAPPER) and error.strength is Strength.CRASH)
            or (roles & Role.WRAPPER and is_relayed and error.strength > Strength.HINT)
            or (roles & Role.SYMPTOM and error.background)
            or error.quoted.body.startswith(tools)
        ):
            pointed_at.append(each)
    for each in pointed_at[-_TRIES:]:
        each.is_pointed_at = each.error.background or not transcript.excuses(each.error)


def _mark_consequences(standing: list[Features]) -> None:
    lost: set[str] = set()  # the processes that have lost a peer, or were told to stop
    for each in standing:
        error = each.error
        each.is_consequence = error.quoted.source in lost and error.strength < Strength.TRACE
        if error.role in Role.PEER | Role.SIGNAL and error.strength > Strength.HINT:
            lost.add(error.quoted.source)
    causes = [e for e in standing if e.error.role is Role.CAUSE and not e.is_consequence]
    causes = sorted(causes, key=lambda each: each.error.strength)[-_TRIES:]
    launched = Role.LAUNCHER in _roles(standing)
    for each in standing:
        each.is_consequence |= any(_explains(cause, each, launched) for cause in causes)


def _explains(cause: Features, effect: Features, launched: bool) -> bool:
    first, then = cause.error, effect.error
    if then.role is Role.SIGNAL:
        return first.strength >= Strength.TRACE
    if then.role in Role.PEER | Role.SYMPTOM:
        # A cause in a weaker form counts only from just above, or if a launcher ran both.
        adjacent = first.end < then.start and cause.distance == effect.distance
        sibling = launched and then.role is Role.PEER
        definite = first.strength > Strength.HINT
        return first.strength >= then.strength or (adjacent and definite) or sibling
    missing = _MISSING_MODULE.match(then.quoted.message)
    if missing and (package := _PIP_ERROR.match(first.quoted.body)):
        return package[1] == missing[1]
    # The program itself took a trace that it logged as a warning for harmless.
    return bool(then.introduction and then.introduction.is_warning) and first.start > then.end
