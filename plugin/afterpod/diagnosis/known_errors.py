"""What well-known errors say about whose failure it was, and about the fix.

The table is applied to a diagnosis when it is shown, so it covers stored ones too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from afterpod.causes import Blame
from afterpod.diagnosis.lazy_pattern import LazyPattern


class KnownError(NamedTuple):
    blame: Blame
    retryable: bool | None  # whether the same run could well succeed; None if it does not show
    advice: str | None = None  # may hold {image} and {node}


UNKNOWN = KnownError("unknown", None)
_CHECK_NODE = (
    "This is usually a hardware fault: run it on another node, and have node {node} checked."
)
_XID = r"Xid(?: \(PCI:[^)]{1,20}\))?(?: error)?[ :=]++"

# The first row whose pattern is found is used.
# fmt: off
_TABLE = (
    # https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
    (LazyPattern(r"uncorrectable (?:ECC|NVLink)|ECC_UNCORRECTABLE|[Dd]ouble.[Bb]it ECC",
                 r"fallen off the bus|GPU is lost|GPU requires reset",
                 rf"{_XID}(?:48|6[234]|74|79|9[245]|119|120|140)\b"),
     KnownError("cluster", True, _CHECK_NODE)),
    (LazyPattern(r"Driver/library version mismatch|system not yet initialized"),
     KnownError("cluster", True, "Have the GPU driver of node {node} checked.")),
    (LazyPattern(r"NET/IB.{0,40}(?:Got completion|async fatal|port error)|IBV_WC_RETRY_EXC_ERR",
                 r"(?:NCCL|nccl|[Ss]ocket\w*Connect).{0,200}(?:No route to host|is unreachable)"),
     KnownError("cluster", True, "Have the network between the job's nodes checked.")),
    # Without a path, the second is about a socket.
    (LazyPattern(r"Stale file handle|[Tt]ransport endpoint is not connected: .?/",
                 r"/\S{1,400}: [Tt]ransport endpoint is not connected"),
     KnownError("cluster", True, "A volume lost its server: check its mount on node {node}.")),
    (LazyPattern(r"Temporary failure in name resolution"),
     KnownError("cluster", True, "The DNS server did not answer: check the cluster's DNS.")),
    (LazyPattern(r"(?:CUDA|HIP)(?: error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY",
                 r"OOM when allocating"),
     KnownError("workload", False, "The GPU's memory ran out, which the pod's memory limit does "
                "not change: use smaller batches, or a GPU with more memory.")),
    (LazyPattern(r"OutOfMemoryError: (?:Java heap|GC overhead)|JavaScript heap out of memory"),
     KnownError("workload", False, "The runtime's own heap is full: raise -Xmx or "
                "--max-old-space-size, within the container's memory limit.")),
    (LazyPattern(r"insufficient shared memory|out of shared memory\. Please",
                 r"/dev/shm.{0,200}(?:No space|\bsize\b)|No space.{0,200}/dev/shm"),
     KnownError("workload", False, "A pod's /dev/shm has only 64Mi by default: mount an emptyDir "
                "with medium Memory there.")),
    (LazyPattern(r"No space left on device|Disk quota exceeded"),
     KnownError("unknown", None, "A disk is full: check the size of the volume that it writes "
                "to.")),
    # The node gives a container its GPU and driver, if the pod asked for one.
    (LazyPattern(r"lib(?:cuda|nvidia-ml)\.so|nvidia-smi",
                 r"\bno (?:CUDA |NVIDIA )?(?:GPU|driver)|\b(?:CUDA|GPU)s? (?:is |are )?not avail",
                 ignore_case=True),
     UNKNOWN),
    (LazyPattern(r"No module named|Cannot find module|ClassNotFoundException|command not found",
                 r"there is no package called|cannot open shared object file"),
     KnownError("workload", False, "The program needs something that it cannot find: check that "
                "image {image} has it.")),
    (LazyPattern(r"exec format error"),
     KnownError("workload", False, "Image {image} may be built for another CPU than that of node "
                "{node}, or a script lacks its #! line.")),
    # Whatever its exception, the other end may be at fault, or the way there.
    (LazyPattern(r"\b(?:connect(?:ion)?(?:\w{0,9}Error)?|timed out|timeout|nccl|unavailable)\b",
                 r"\b(?:ECONN[A-Z]{5,7}|ETIMEDOUT|fetch failed)\b", ignore_case=True),
     UNKNOWN),
    # Training that has diverged may not do so again.
    (LazyPattern(r"\b(?:Value|Assertion)Error\b.{0,200}\bloss\b.{0,40}\bnan\b", ignore_case=True),
     KnownError("workload", None)),
    (LazyPattern(r"\b(?:Key|Index|Type|Value|Name|Attribute|Syntax|Indentation|Import|Assertion"
                 r"|ZeroDivision|UnboundLocal|NotImplemented|Recursion|Reference|NoMethod)Error\b",
                 r"(?:NullPointer|ClassCast|OutOfBounds|IllegalArgument|NumberFormat|Arithmetic"
                 r"|Analysis)Exception|nil pointer dereference|index out of (?:range|bounds)",
                 r"device-side assert|shapes cannot be multiplied|size mismatch|the same device",
                 r"must match the size of|error: (?:unrecognized|the following) arguments",
                 r"\.\w{1,5}:\d++:\d++: error|undefined reference to"),
     KnownError("workload", False)),
)
# fmt: on


def known_error(line: str, excerpt: Sequence[str] = ()) -> KnownError:
    """Look up a diagnosis. NCCL's errors name only a kind, so their excerpt is searched too."""
    text = "\n".join((line, *excerpt)) if "nccl" in line.lower() else line
    return next((known for pattern, known in _TABLE if pattern.search(text)), UNKNOWN)
