"""`--notify` on a real cluster, with a loopback webhook and a loopback mail server."""

import contextlib
import os
import re
import time

import pytest

from support.manifests import job, pod
from support.notified import TOKEN, mail_server, webhook
from support.product import eventually

ERROR = "ValueError: the batch has no labels"
FAIL = f"echo starting; echo '{ERROR}' >&2; exit 1"


@pytest.fixture
def notified(cluster, namespace, tmp_path):
    with contextlib.ExitStack() as stack:
        with cluster.network():
            hook, inbox = stack.enter_context(webhook()), stack.enter_context(mail_server())
        (urls := tmp_path / "urls").write_text(f"{hook.url}\n{namespace}={inbox.url}\n")
        options = "--api-logs", "-n", namespace, "--notify-file", urls, "--stuck-after", "5s"
        yield cluster.daemon(tmp_path / "archive", *options), hook, inbox


def test_each_failure_is_told_once_and_nothing_else(cluster, namespace, notified):
    daemon, hook, inbox = notified

    def outcome(workload):
        return eventually(lambda: daemon.records(kind="outcome", workload=workload), 240, workload)

    def told(name):
        eventually(lambda: any(name in message["title"] for message in hook.messages), 120, name)
        eventually(lambda: any(name in message["Subject"] for message in inbox.messages), 60, name)

    cluster.apply(namespace, job(pod("old", "echo 'KeyError: old'; exit 1")))
    cluster.kubectl("wait", "-n", namespace, "job/old", "--for=condition=Failed", "--timeout=120s")
    time.sleep(1)  # a status has whole seconds, so a failure in the second of the start is news
    with daemon:
        second_try = pod("flaky", '[ "$TRY" = 1 ] || exit 3')
        field = "metadata.annotations['batch.kubernetes.io/job-index-failure-count']"
        variable = {"name": "TRY", "valueFrom": {"fieldRef": {"fieldPath": field}}}
        second_try["spec"]["containers"][0]["env"] = [variable]
        per_index = {"completionMode": "Indexed", "completions": 1, "backoffLimitPerIndex": 1}
        cluster.apply(
            namespace,
            job(pod("doomed", FAIL), backoffLimit=2),
            job(second_try, backoffLimit=5, **per_index),
            job(pod("homeless", nodeSelector={"gpu": "none-such"})),
        )
        [flaky] = outcome("job/flaky")
        told("doomed")
        told("homeless")
        outcome("job/old")
        cluster.delete(namespace, "jobs", "--all")
        outcome("job/homeless")
    with daemon:
        cluster.apply(namespace, pod("last", "echo 'OSError: last words'; exit 2"))
        told("last")
    expected = [
        f"job/doomed failed in {namespace}: error (blame: workload)",
        f"job/homeless is stuck in {namespace}: unschedulable",
        f"pod/last failed in {namespace}: error",
    ]
    assert sorted(message["title"] for message in hook.messages) == expected
    assert sorted(message["Subject"] for message in inbox.messages) == expected
    assert sum(ERROR in message["message"] for message in hook.messages) == 1
    assert sum(ERROR in message.get_content() for message in inbox.messages) == 1
    assert (flaky["cause"], flaky["pod_counts"]) == ("succeeded", {"error": 1, "succeeded": 1})
    assert len(daemon.records(kind="diagnosis", workload="job/doomed")) == 3
    assert len(daemon.records(kind="outcome")) == 5
    assert TOKEN not in daemon.log


@pytest.mark.skipif(not os.environ.get("AFTERPOD_LONG_TESTS"), reason="it takes many minutes")
@pytest.mark.timeout(3600)
def test_200_jobs_that_fail_alike_give_five_messages_at_most(cluster, namespace, notified):
    daemon, hook, inbox = notified
    daemon.argv += ["--stuck-after", "0"]

    def reported(titles):
        return sum(int((re.match(r"\d+", title) or [1])[0]) for title in titles)

    with daemon:
        jobs = [job(pod(f"sweep-{n}", FAIL.replace("batch", f"batch {n}"))) for n in range(200)]
        for at in range(0, len(jobs), 50):  # a node takes only 110 pods
            cluster.apply(namespace, *jobs[at : at + 50])
            eventually(lambda at=at: len(daemon.records(kind="end")) >= at, 900, "room")
        eventually(lambda: len(daemon.records(kind="outcome")) == 200, 900, "all outcomes")
        eventually(lambda: len(hook.messages) > 1 and len(inbox.messages) > 1, 120, "a summary")
    print([message["title"] for message in hook.messages])
    # They are one fold, whose last summary can still be a quarter of an hour away.
    assert len({each["diagnosis"]["signature"] for each in daemon.records(kind="outcome")}) == 1
    for titles in ([m["title"] for m in hook.messages], [m["Subject"] for m in inbox.messages]):
        assert len(titles) + (reported(titles) < 200) <= 5
    assert all("has no labels" in message["message"] for message in hook.messages)
