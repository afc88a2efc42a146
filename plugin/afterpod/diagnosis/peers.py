"""Errors that tell of another process of the job, and what they say about which one."""

from dataclasses import dataclass

from afterpod.diagnosis.lazy_pattern import LazyPattern, words


@dataclass(frozen=True, slots=True)
class Peer:
    """The other end of a failed connection. The error may name it in any of three ways."""

    # True for a collective library's error. A plain "connection refused" may as well be about
    # a database, so it counts only if it names a pod of the workload.
    in_job: bool
    silent: bool  # it did not answer in time; otherwise it closed or refused the connection
    # It was only told that another rank had timed out, so it was waiting for no one itself.
    notified: bool = False
    died: bool = False  # an MPI launcher says that a process on that host has ended
    address: str | None = None
    host: str | None = None
    rank: int | None = None


_COLLECTIVE = words(
    r"gloo.{0,120}?(?:closed by|reset by|timed out|broken pipe|(?:read|write) error|refused)",
    r"gloo.{0,120}?(?:connectfullmesh|socket closed|application timeout|unexpectedly closed)",
    r"connection closed by (?:remote )?peer",
    r"timed out waiting \d++ms for (?:send|recv)",
    r"socket(?:startconnect|pollconnect|progress)\w*+:.{0,120}(?:reset|refused|closed|timed out)",
    r"socket\w{0,20}connect:.{0,120}(?:connection abort|no route)|watchdog got stuck",
    r"ncclremoteerror|remote process exit",
    r"collective operation timeout|(?:an error or timeout|timeout at).{0,40}(?:watchdog|work)",
    r"some nccl operations have failed|taking the entire process down|nccl communicator was abort",
    r"nccl.{0,200}?(?:connection (?:reset|refused|closed)|socket timeout|wait timeout)",
    r"(?:received|observed) (?:a |flight recorder )?dump signal",
    r"successfully reached monitoredbarrier",
    r"failed to pass monitoredbarrier|monitoredbarrier.{0,80}(?:fail|timed out)",
    r"dist(?:network|store)error(?!.*(?:in use|listen))",
    r"rendezvous(?:connection|timeout|closed)error|rendezvous.{0,80}(?:timed out|failed to send)",
    r"c10d.{0,60}(?:recvvalue|sendbytes|waitforinput|socket has timed out)|tcpstore.{0,80}fail",
    r"failed to recv, got 0 bytes|waiting for clients|store based barrier",
    r"(?:another|a peer|other) (?:rank|worker)s? (?:\w++ ){0,2}(?:fail|died|crashed)",
    r"horovod has been shut down|coordination service.{0,120}(?:unhealthy|heartbeat|another task)",
)
_NETWORK = words(
    r"connection (?:reset|refused|closed|aborted|timed out)|broken pipe|no route to host",
    r"econn(?:reset|refused)|(?:failed|unable|could ?n.t) (?:to )?connect|i/o timeout",
)
# Open MPI's launcher, MPICH's and Intel's, and Open MPI's signal handler in the rank itself.
_DEAD_RANK = LazyPattern(
    r"(?:process rank \d++ with pid \d++ on|remote daemon: \S++ on)\s++node ([\w.-]{1,253}+)",
    r"pid \d++ running at ([\w.-]{1,253}+)",
    r"\[([\w.-]{1,253}+):\d++\] (?:\*\*\* (?:process received signal|end of error)|signal)",
)
_LAUNCHER = words(
    r"bad termination|lost communication with|has exited due to process rank",
    "process received signal",
)
_SILENT = words(r"timed out|timeout(?!\))|timing out|failed to pass")
_ADDRESS = LazyPattern(
    r"(?<![\w.])(\d{1,3}(?:\.\d{1,3}){3})(?!\w|\.\d)", r"\[([\da-f]{0,4}(?::[\da-f]{0,4}){2,7})\]:"
)
_HOST = LazyPattern(
    r"(?:remote peer |host='|connect(?:ing)? to \(?|addresses of \(|dial tcp |://)"
    r"([a-z][a-z\d.-]{0,252}+)"
)
_RANK = LazyPattern(
    r"ranks? (\d{1,7})(?>(?:, \d++)*) failed to pass|dump signal.{0,60} from rank (\d{1,7})"
)


def reports_peer(text: str) -> bool:
    """Whether lower-case text only tells of a dead or silent process of the same job."""
    return bool(_COLLECTIVE.search(text))


def peer_of(message: str, context: str) -> Peer | None:
    """Describe the peer that `message` tells of. `context` is the rest of its report."""
    message = message.lower()
    report = f"{message}\n{context.lower()}" if _LAUNCHER.search(message) else message
    if dead := _DEAD_RANK.search(report):
        return Peer(
            in_job=False, silent=False, died=True, host=dead[dead.lastindex or 0].rstrip(".")
        )
    in_job = reports_peer(message)
    if not in_job and not _NETWORK.search(message):
        return None
    text = f"{message}\n{context.lower()}" if in_job else message
    address, host, rank = _ADDRESS.search(message), _HOST.search(text), _RANK.search(message)
    closed = "closed by" in message or "reset by" in message
    return Peer(
        in_job=in_job,
        silent=not closed and bool(_SILENT.search(message)),
        notified="dump signal" in message and "this local rank" not in message,
        address=address[1] or address[2] if address else None,
        host=host[1].rstrip(".") if host else None,
        rank=int(rank[1]) if rank and rank[1] else None,
    )
