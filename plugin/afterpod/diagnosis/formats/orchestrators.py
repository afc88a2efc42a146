"""CI runners, workflow engines, launchers and packagers: programs that run other programs."""

from afterpod.diagnosis.candidates import Role, Strength
from afterpod.diagnosis.formats import layouts as read
from afterpod.diagnosis.formats.layouts import Format, crash
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.window import LogRow

# After a verdict, these show that it was not the last word. GitLab runs `after_script` for a
# script that succeeded too.
REPRIEVES = ("for successful job", "starting attempt", "failed. retrying")
# A verdict holds one of these, at any level.
VERDICT_WORDS = (
    *("exit", "non-zero", "running after", "failed job", "marking task", "post job"),
    *("exception: [", ") config(", "[help ]", " phase)", "]run "),
)
# GitHub's runner goes on with these, which are a verdict only after an annotated error.
NEXT_STEP = ("##[group]run ", "post job cleanup")

_NEXTFLOW_SECTION = LazyPattern(
    r"Caused by:|Command [\w ]++:$|Work dir:|Container:|Source block:|Tip: "
)


def _nextflow_error(rows: list[LogRow], start: int) -> tuple[int, int]:
    """The cause, and then sections that indent the failed task's script and output."""
    end = read.block_end(rows, start, _NEXTFLOW_SECTION)
    causes = (index + 1 for index in range(start, end) if rows[index].body == "Caused by:")
    return next(causes, start), end


# fmt: off
FORMATS = (
    crash("error executing process", r".{0,120}Error executing process > ", _nextflow_error),
    Format("^error in rule", r"Error in rule \w++:$"),  # Snakemake
    crash("task exited",
          r".{0,80}Task exited with return code (?:-9|-11|Negsignal.SIG(?:KILL|SEGV))"),
    crash("been killed", r".{0,120}Application has been killed\. Reason: "),  # Spark
    Format("noticed that", r".{0,20} noticed that process rank .* exited on",
           strength=Strength.CRASH),
    Format("bad termination|lost communication|exited due to",
           r"= ++BAD TERMINATION |\w++ has (?:lost communication|exited due to process rank)",
           read.followed_by(r"=|This is usually|node "), Strength.TRACE),  # MPICH, Open MPI
    Format("^no output|^too long|exceeded|took longer|^timeout",
           r"No output has been received in the last|Too long with no output"
           r"|.{0,80}exceeded the maximum (?:time|execution|log)|.{0,30}execution took longer than"
           r"|Timeout (?:has been exceeded|\(.{1,20}\) reached)|timeout: sending signal ",
           read.single, certain=True),
)

VERDICT = (
    r'" (?:failed and )?exited with [1-9]\d*+(?:\.$| during )',  # Travis
    r"^process completed with exit code|^post job cleanup|^##\[group\]run ",  # GitHub
    r"^the command '.*' returned a non-zero code",
    r"^running after.script|^uploading artifacts for failed job",  # GitLab
    r"^(?:job failed: (?:command terminated with )?|script returned )exit code [1-9]\d*+$",
    r"^marking task as (?:failed|up_for_retry)|^\[help 1\] http",  # Airflow, Maven
    r"^(?:error: )?bad exit status from |^exception(?:\(\S++ config|: \[error)\(",
    r"^\W*+(?:error: )?\S++ failed \(\w++ phase\)",  # Portage
)
ROLES = {
    Role.VERDICT: VERDICT,
    Role.LAUNCHER: (
        r"exits with return code|(?:mpirun|prterun) detected|^primary job ",
        r"^process failed, exit code -?[1-9]|^srun: error: .*exited with exit code",
    ),
    Role.SIGNAL: (r"received sig(?:term|int|hup)|\*\*\* (?:job|step) .{0,80}cancelled at",),
    Role.EXIT: (
        r"^finished: failure$|^failed to execute job \d++ for task|^-- check '",
        r"taskkilledexception|: abort(?:ing|ed) (?:task$|commit )|not find coarsegrainedscheduler",
        r"data source write support \S++ (?:is aborting|aborted)",
    ),
    Role.BUILD_FAILED: (r"^evaluation failed :|look above for",),
    Role.WRAPPER: (
        r"cannot execute: .{0,60}spark-submit|returned a failure|docker container failed",
        r"terminated with an error exit status|^error (?:in|executing) rule |^ruleexception",
        r"py4jjavaerror: an error occurred while calling|\.pythonexception:$|raytaskerror",
        r"error occurred while executing op|_failure - execution of ",  # Dagster
        r"bad termination of one|lost communication with a remote|exited due to process rank",
    ),
    Role.SYMPTOM: (
        r"sparkcontext (?:was|has been) shut ?down|on a stopped sparkcontext|sparkenv\$\.get",
        r"with no output|exceeded the maximum (?:time|exec)|execution took longer",
        r"^timeout(?:: sending| has been exc| \(.{1,20}\) reached)",
    ),
}
# fmt: on
