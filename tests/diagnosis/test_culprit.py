"""Which pod of a distributed job is blamed."""

import pytest

from afterpod.diagnosis.culprit import JobMember, pick_culprit
from afterpod.diagnosis.engine import diagnose
from afterpod.diagnosis.peers import peer_of
from afterpod.diagnosis.window import LogLine
from afterpod.runtime import times

CLOSED = "RuntimeError: [gloo/pair.cc:553] Connection closed by peer [{}]:5010."
LOST = CLOSED.format("127.0.0.1")
TIMED_OUT = "RuntimeError: [gloo/buffer.cc:78] Timed out waiting 8000ms for recv operation"
BARRIER = "RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 2000 ms"
OWN = "KeyError: 'label'"


def at(seconds):
    return times.to_text(int(seconds * times.SECOND))


def pod(index, error=None, printed=10, ended=20, rank=None, **facts):
    prefix = f"[rank{index if rank is None else rank}]: "
    texts = ["Traceback (most recent call last):", '  File "a.py", line 1, in <module>', error]
    finding = diagnose([LogLine(prefix + text, at(printed)) for text in texts]) if error else None
    facts.setdefault("failed", error is not None)
    facts |= {"names": (f"10.0.0.{index}", f"job-{index}"), "replica": index}
    if finding:
        return JobMember(f"pod-{index}", finding.time, True, finding.peer, finding.rank, **facts)
    return JobMember(f"pod-{index}", at(ended), False, None, None, **facts)


def blamed(*members):
    culprit = pick_culprit(members)
    return culprit and (culprit.uid, culprit.basis)


def test_without_a_victim_nobody_is_singled_out():
    assert blamed(pod(0, OWN), pod(1, "ValueError: x"), pod(2)) is None


def test_the_culprit_may_exit_last_or_be_deleted_while_it_exits():
    culprit = pick_culprit([pod(0, LOST, 11, 12), pod(1, OWN, 10, 60, failed=False)])
    assert (culprit.uid, culprit.basis) == ("pod-1", "failed-first")
    assert culprit.victims == ("pod-0",)


def test_a_culprit_that_was_killed_needs_no_error():
    culprit = pick_culprit([pod(0, LOST), pod(1, ended=10, failed=True), pod(2)])
    assert (culprit.uid, culprit.victims) == ("pod-1", ("pod-0",))


def test_the_only_rank_that_was_merely_told_of_the_timeout_kept_the_others_waiting():
    told = "RuntimeError: Received a dump signal due to a collective timeout from rank 0"
    waiting = pod(0, TIMED_OUT), pod(2, TIMED_OUT)
    culprit = pick_culprit([*waiting, pod(1, told, 10.5)])
    assert culprit == ("pod-1", "silent", ("pod-0", "pod-2"))
    assert blamed(*waiting, pod(1, told, 10.5), pod(3, told, 10.5)) is None
    assert blamed(*waiting, pod(1, told.replace("rank 0", "this local rank"), 10.5)) is None


def test_an_address_picks_among_pods_that_failed_together():
    members = pod(0, CLOSED.format("10.0.0.2")), pod(1, OWN, 9), pod(2, OWN, 9.5)
    assert blamed(*members) == ("pod-2", "named")


def test_a_named_pod_that_was_stopped_later_loses_to_an_earlier_error():
    members = pod(0, CLOSED.format("10.0.0.2")), pod(1, OWN, 9), pod(2, ended=50)
    assert blamed(*members) == ("pod-1", "failed-first")


def test_an_error_printed_after_the_victims_still_counts():
    assert blamed(pod(0, LOST), pod(1, OWN, 30, 31), pod(2)) == ("pod-1", "own-error")


def test_a_rank_names_a_pod_only_where_indexes_are_ranks():
    assert blamed(pod(1, BARRIER), pod(0), pod(2)) == ("pod-2", "named")
    assert blamed(pod(1, BARRIER, rank=8), pod(0), pod(2)) is None


def test_a_refused_connection_makes_a_victim_only_if_it_names_a_pod_of_the_job():
    refused = "OSError: HTTPConnection(host='{}.svc', port=80): Connection refused"
    assert blamed(pod(0, refused.format("job-1")), pod(1, OWN, 9)) == ("pod-1", "named")
    assert blamed(pod(0, refused.format("postgres")), pod(1, OWN, 9)) is None


def test_the_only_silent_pod_is_blamed_but_not_one_of_several():
    assert blamed(pod(0, TIMED_OUT), pod(1), pod(2, TIMED_OUT)) == ("pod-1", "silent")
    assert blamed(pod(0, TIMED_OUT), pod(1), pod(2)) is None


def test_a_closed_connection_does_not_blame_a_pod_that_ran_on():
    assert blamed(pod(0, LOST), pod(1, ended=50)) is None


def test_a_rank_that_arrives_after_the_others_gave_up_is_blamed():
    culprit = pick_culprit([pod(0, TIMED_OUT), pod(1, LOST, 25, 26), pod(2, TIMED_OUT)])
    assert culprit == ("pod-1", "silent", ("pod-0", "pod-2"))


def test_a_late_rank_that_a_barrier_names_is_blamed():
    reached = "RuntimeError: Rank 1 successfully reached monitoredBarrier, but received errors"
    members = pod(1, reached, 9.9), pod(0, BARRIER), pod(2, LOST, 10.5)
    assert blamed(*members) == ("pod-2", "named")


def test_an_error_in_a_victims_exit_hook_does_not_make_it_the_culprit():
    texts = ["Traceback (most recent call last):", '  File "a.py", line 1, in <module>', LOST]
    texts.append("ERROR tracker: the bucket is gone")
    assert diagnose([LogLine(text) for text in texts]).peer.in_job


def test_ranks_that_all_time_out_have_no_culprit():
    assert blamed(pod(0, TIMED_OUT), pod(1, TIMED_OUT, 15)) is None


def test_a_pod_that_succeeded_early_is_blamed_only_if_it_is_named():
    early = pod(1, ended=5, succeeded=True)
    assert blamed(pod(0, LOST), early) is None
    assert blamed(pod(0, CLOSED.format("10.0.0.1")), early) == ("pod-1", "named")


@pytest.mark.parametrize(
    ("line", "rest"),
    [
        ("prterun noticed that process rank 1 with PID 44 on node job-1 exited on signal 9.", ""),
        ("[job-1:00044] *** Process received signal ***", ""),
        ("mpirun has exited due to process rank 1 with PID 0 on", "node job-1 exiting improperly."),
        ("ORTE has lost communication with a", "Remote daemon: [[1,0],2] on node job-1"),
        ("=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES", "=   PID 44 RUNNING AT job-1"),
    ],
)  # fmt: skip
def test_an_mpi_launcher_names_the_host_of_a_dead_rank(line, rest):
    peer = peer_of(line, rest)
    assert (peer.host, peer.died) == ("job-1", True)
