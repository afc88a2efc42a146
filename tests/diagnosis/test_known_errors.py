"""Whose failure an error shows it to be."""

import pytest

from afterpod.diagnosis.known_errors import known_error
from afterpod.history.reasons import fault_in

REMOTE = "DistBackendError: NCCL error: remote process exited or there was a network error"
FABRIC = "NET/IB : Got completion from peer 10.0.0.7<39138> with error 12, opcode 0, len 0"


@pytest.mark.parametrize(
    ("line", "blame", "retryable"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "cluster", True),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=412", "cluster", True),
        ("NVRM: Xid (PCI:0000:3b:00): 13, Graphics Exception", "unknown", None),
        (FABRIC, "cluster", True),
        ("socketStartConnect: Connect to 10.0.0.5<47> failed : No route to host", "cluster", True),
        ("KeyError: 'label'", "workload", False),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "workload", False),
        ("ValueError: connection to db timed out", "unknown", None),
        ("RuntimeError: Connection closed by peer [10.0.0.9]:25993", "unknown", None),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)", "unknown", None),
        (REMOTE, "unknown", None),
        ("OSError: [Errno 28] No space left on device", "unknown", None),
        ("OSError: [Errno 107] Transport endpoint is not connected: '/data/a'", "cluster", True),
        ("ls: cannot access '/data': Transport endpoint is not connected", "cluster", True),
        ("OSError: [Errno 107] Transport endpoint is not connected", "unknown", None),
        ("OSError: [Errno 28] No space left on device: '/dev/shm/a'", "workload", False),
        ("Error while creating shared memory segment /dev/shm/nccl-a (size 96)", "workload", False),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/dev/shm/a'", "unknown", None),
        ("ImportError: libcuda.so.1: cannot open shared object file", "unknown", None),
        ("ImportError: libGL.so.1: cannot open shared object file", "workload", False),
        ("AssertionError: CUDA is not available", "unknown", None),
        ("ValueError: NCCLGroup is only supported with GPUs, no GPUs found!", "unknown", None),
        ("TypeError: fetch failed", "unknown", None),
        ("ValueError: download failed: ConnectionResetError(104)", "unknown", None),
        ("ValueError: loss is NaN at step 4012", "workload", None),
        ("RuntimeError: the export is stale", "unknown", None),
    ],
)
def test_blame(line, blame, retryable):
    assert known_error(line)[:2] == (blame, retryable)


@pytest.mark.parametrize(("name", "blame"), [("default", "cluster"), ("trainer", "workload")])
def test_only_the_default_service_account_is_the_clusters_to_make(name, blame):
    message = f'error looking up service account ml/{name}: serviceaccount "{name}" not found'
    assert fault_in("never-created", message).blame == blame


def test_only_nccls_errors_are_judged_by_the_lines_around_them():
    assert known_error(REMOTE, [REMOTE, "Last error:", FABRIC]).blame == "cluster"
    assert known_error("KeyError: 'label'", [FABRIC, "KeyError: 'label'"]).blame == "workload"
