"""Named facts about each candidate, from its place in the log. `ranking` orders by them."""

from dataclasses import dataclass
from itertools import islice, pairwise

from afterpod.diagnosis.candidates import Candidate, Check, Role, Strength
from afterpod.diagnosis.formats import orchestrators, unit_tests
from afterpod.diagnosis.last_words import last_words
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.transcript import Transcript, tidies
from afterpod.diagnosis.window import LogRow

# SIGKILL and SIGTERM, which come from outside; and any signal.
KILLED, _SIGNALLED = (137, 143), range(129, 160)
# Each of these costs a pass over the window.
_TRIES = 8
# A program whose thread has died may still empty a queue before it hangs.
_DRAINING_ROWS = 20
# How far above the ending an error may be what it sums up, and how far above an earlier summary.
_SUMMED_UP_ROWS, _ADJACENT_ROWS = 40, 4
# How far below a failed test's name its own output may lie.
_OUTPUT_ROWS = 30
# So many rows after a build's last word of failure are other work, and no footer.
_FOOTER_ROWS = 40

_MISSING_MODULE = LazyPattern(r"ModuleNotFoundError: No module named '(\w++)'")
_PIP_ERROR = LazyPattern(r"ERROR: .{0,60}?(?:Package '|requirement |found for )(\w++)")
_CHECKS = words(
    r"(?<![/.])(?:tests?|specs?|examples?|suites?|compil\w*+|build(?:ing)?|\w*lint|checks?|task"
    r"|passed|npm|make)\b(?![/.]\w)"
)
_FAILED = words(r"fail|errors?\b(?!:)|err!|unsuccess|did not (?:pass|succeed)")
_TEST_COUNT = words(r"\d++ (?:failed|failing|failures?)\b|tests?\b|^fail\s")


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
    def is_wrapper(self) -> bool:
        return self.error.role is Role.WRAPPER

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
    _mark_routine(live, transcript, is_cut=end < len(rows) or start > 0)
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
    _mark_pointed_at(live, ending, transcript, hung=exit_code in _SIGNALLED)
    if exit_code not in _SIGNALLED:
        said = last_words(transcript, [each.error for each in ending])
        described += (Features(e, survived=e.certain, is_pointed_at=e.certain) for e in said)
    _mark_consequences([each for each in described if each.stands and not each.is_overtaken])
    return described


def _failed_step(rows: list[LogRow], candidates: list[Candidate]) -> tuple[int, int]:
    """Give the rows from the `$` prompt of the step that failed to the first verdict on it."""
    verdicts = [each for each in candidates if each.role is Role.VERDICT]
    if verdicts and candidates[-1].strength is not Strength.CRASH:
        whole = Transcript(rows, candidates)
        later = rows[verdicts[0].end :]
        reprieves = (r.index for r in later if any(w in r.shape for w in orchestrators.REPRIEVES))
        reprieve = max(reprieves, default=-1)
        for verdict in verdicts:
            if verdict.end > reprieve and not whole.has_main_loop(verdict.end):
                prompts = (r.index for r in rows[verdict.end :: -1] if _is_prompt(r, rows))
                return max(next(prompts, 0), reprieve), verdict.end + 1
    for verdict in verdicts:  # the job went on, so it only quoted a runner
        verdict.role = Role.EXIT
    return 0, len(rows)


def _is_prompt(row: LogRow, rows: list[LogRow]) -> bool:
    """Yarn shows its scripts in the same way as a runner shows its steps."""
    above = rows[max(row.index - 2, 0) : row.index]
    return row.body.startswith("$ ") and not any(r.body.startswith("yarn run") for r in above)


def _mark_routine(live: list[Features], transcript: Transcript, is_cut: bool) -> None:
    tallies = [each.error for each in live if each.error.role in Role.TALLY]
    rows = reversed(transcript.rows)
    clean = next((row.index for row in rows if unit_tests.ends_a_clean_run(row)), 0)
    failed = max((tally.start for tally in tallies if tally.start < clean), default=-1)
    tally = tallies[-1] if tallies else None
    of_tests = tally and _TEST_COUNT.search(tally.quoted.message.lower())
    for each in live:
        error, start = each.error, each.error.quoted.index
        passed = failed < start < clean and not (error.check or error.certain or error.script)
        # Tests may print a main loop too, and a job may name each failed item as it goes.
        if tally and (of_tests or (error.check is Check.NAMED and tally.role is Role.COUNT)):
            start = max(start, tally.start)
        probed = (error.check or error.role in Role.TALLY) and transcript.has_main_loop(start)
        each.is_routine = bool(passed or probed or transcript.is_routine(error))


def _mark_survivors(live: list[Features], transcript: Transcript) -> list[Features]:
    """Go up from the end for as long as no work lies between errors, and list those in order."""
    ending: list[Features] = []
    end, distance, tries = len(transcript.rows), 0, _TRIES
    least = Strength.NEUTRAL
    for each in reversed(live):
        error = each.error
        each.distance = len(transcript.rows) - error.end
        sums_up = error.role in Role.TALLY | Role.LAUNCHER
        if not tries or not (sums_up or error.strength >= least):
            continue
        after = transcript.after(error, end)
        # Later steps do not undo a failed one, if the program then ends in failure.
        confirmed = error.strength > Strength.HINT or any(later.is_summary for later in ending)
        if after.moved_on and (after.recovered or not (sums_up and confirmed)):
            # Exit hooks log errors of their own, so a stronger form above those is still weighed.
            is_hint = error.strength is Strength.HINT
            least, tries = max(least, Strength.REPORTED if is_hint else Strength.TRACE), tries - 1
            continue
        least, end, distance = Strength.NEUTRAL, min(end, error.start), distance + after.steps
        # A program dies once, so it caught all but the last of its own tracebacks.
        each.survived = any(error.script == later.error.script != "" for later in ending)
        each.distance = (
            0 if ending and (error.certain or error.background or error.script) else distance
        )
        ending.insert(0, each)
    return ending


def _is_about_checks(error: Candidate) -> bool:
    text = error.quoted.message.lower()
    return bool(_CHECKS.search(text) and _FAILED.search(text))


def _mark_failed_checks(live: list[Features], ending: list[Features], text: Transcript) -> None:
    """A build goes on after a failed check, so what follows one says little."""
    roles = {each.error.role for each in ending}
    tallied = max((e.error.quoted.index for e in live if e.error.role in Role.TALLY), default=-1)
    announced = any(each.is_summary or each.error.check for each in ending)
    own = [e.error for e in ending if not (e.is_summary or _is_about_checks(e.error))]

    def is_confirmed(error: Candidate) -> bool:
        if error.check is Check.LOCATED and any(
            other.strength >= Strength.REPORTED and not other.check for other in own
        ):
            return False
        if error.certain or error.quoted.index < tallied:
            return True
        if error.check is Check.NAMED:
            return announced and not own
        return announced or (error.check is Check.STATED and not ending)

    checks = [e for e in live if e.error.check and (e.is_wrapper or not e.is_summary)]
    if Role.FALLOUT in roles or not (checks := [e for e in checks if is_confirmed(e.error)]):
        return
    last = max(tallied, checks[-1].error.end)
    if any(error.start > last and error.strength > Strength.LOGGED for error in own):
        return
    footer = text.between(last + 1, len(text.rows))
    work = (row for row in footer if not (row.is_indented or "|" in row.body or tidies(row)))
    if Role.VERDICT not in roles and any(islice(work, _FOOTER_ROWS, None)):
        return
    checks.sort(key=lambda each: (each.error.check, each.error.certain), reverse=True)
    # SQL scripts often create what may be there already, and go on.
    tried = [e for e in checks[:_TRIES] if "already exists" not in e.error.quoted.shape]
    standing = [each for each in tried or checks[:1] if not text.excuses(each.error)]
    for each in standing or [e for e in checks[:1] if e.error.start < tallied]:
        each.failed_check = each.error.check
    if checks[0].failed_check is Check.NAMED:
        _mark_own_error(checks[0].error, live, text.rows, tallied)


def _mark_own_error(test: Candidate, live: list[Features], rows: list[LogRow], end: int) -> None:
    """Find the error of a test that was only named: right below it, or after the last test."""
    passed = [row.index for row in rows[test.start :] if unit_tests.PASSED_TEST.match(row.body)]
    others = range(min([test.end + _OUTPUT_ROWS, *passed[:1]]), max(passed, default=0) + 1)
    for each in live:
        error = each.error
        says_why = error.role is Role.CAUSE or (error.certain and error.start < end)
        is_definite = error.strength >= Strength.TRACE or error.check is Check.LOCATED
        if says_why and is_definite and error.start > test.end and error.start not in others:
            each.failed_check = Check.STATED
            return


def _mark_pointed_at(
    live: list[Features], ending: list[Features], transcript: Transcript, hung: bool
) -> None:
    """Mark the earlier errors that a summary or a symptom at the end may refer to."""
    roles = Role(0)
    for each in ending:
        roles |= each.error.role
    if hung and live and (last := live[-1]).error.background:
        after = transcript.after(last.error, len(transcript.rows))
        last.is_pointed_at = not after.recovered and after.steps <= _DRAINING_ROWS
    if not ending:
        return
    near = ending[0].error.rows[0].position - _SUMMED_UP_ROWS
    # Tests log errors and pass, but a job that counts failed items logged those failures.
    counted = any(e.error.role is Role.COUNT and not _is_about_checks(e.error) for e in ending)
    least = Strength.LOGGED if counted else Strength.CRASH
    # A tool such as tar goes on after an error, and admits it as it exits.
    tools = {_tool(each.error) for each in ending if each.error.role is Role.EXIT} - {""}
    pointed_at = []
    for each, below in pairwise(live):
        error, summary = each.error, below.error
        # Error words in an indented row are more often the name of a test.
        is_name = error.strength is Strength.HINT and error.quoted.is_indented
        if not each.survived or error.role is not Role.CAUSE or is_name or each in ending:
            continue
        failed_a_step = summary.role in Role.TALLY | Role.WRAPPER
        failed_a_step = failed_a_step and summary.start - error.end <= _ADJACENT_ROWS
        summed_up = failed_a_step or error.rows[-1].position >= near or error.strength >= least
        if (
            (roles & (Role.TALLY | Role.VERDICT) and summed_up)
            or (roles & (Role.LAUNCHER | Role.WRAPPER) and error.strength is Strength.CRASH)
            or (roles & Role.SYMPTOM and error.background)
            or _is_install_of(error, ending)
            or _tool(error) in tools
        ):
            pointed_at.append(each)
    for each in pointed_at[-_TRIES:]:
        each.is_pointed_at = each.error.background or not transcript.excuses(each.error)


def _is_install_of(error: Candidate, later: list[Features]) -> bool:
    """Whether it is pip's error about the very module that a program then could not import."""
    package = _PIP_ERROR.match(error.quoted.body)
    missing = (_MISSING_MODULE.match(each.error.quoted.message) for each in later)
    return bool(package) and any(
        module and package and module[1] == package[1] for module in missing
    )


def _tool(error: Candidate) -> str:
    """The name with which a command-line tool begins its errors, or else nothing."""
    name = error.quoted.body.partition(": ")[0]
    named = error.strength is Strength.REPORTED and name.isalnum() and name.islower()
    return name if named and name not in ("error", "fatal") else ""


def _mark_consequences(standing: list[Features]) -> None:
    launched = any(each.error.role is Role.LAUNCHER for each in standing)
    lost: set[str] = set()  # the processes that have lost a peer, or were told to stop
    for each in standing:
        error = each.error
        each.is_consequence = error.quoted.source in lost and error.strength < Strength.TRACE
        if error.role in Role.PEER | Role.SIGNAL and error.strength > Strength.HINT:
            lost.add(error.quoted.source)
    causes = [e for e in standing if e.error.role is Role.CAUSE and not e.is_consequence]
    installs = any(_is_install_of(e.error, standing) for e in causes)
    for each in standing:
        error = each.error
        if error.role in Role.PEER | Role.SYMPTOM | Role.SIGNAL:
            # A cause in a weaker form explains it only from just above, or through a launcher.
            each.is_consequence |= any(
                cause.error.strength >= error.strength
                or (launched and error.role is Role.PEER)
                or (
                    cause.error.strength > Strength.HINT
                    and cause.error.end < error.start
                    and cause.distance == each.distance
                )
                for cause in causes
            )
        elif error.introduction and error.introduction.is_warning:
            each.is_consequence |= any(cause.error.start > error.end for cause in causes)
        elif installs and _MISSING_MODULE.match(error.quoted.message):
            each.is_consequence = True
