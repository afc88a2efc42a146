"""The watch through stops, lost history and dead connections."""

from collections import Counter

from support import manifests
from support.product import eventually


def ends(daemon, namespace):
    return [(end["pod"], end["cause"]) for end in daemon.records(namespace, kind="end")]


def test_it_resumes_where_it_stopped(cluster, namespace, tmp_path):
    with cluster.daemon(tmp_path / "archive", "-n", namespace) as daemon:
        cluster.apply(namespace, manifests.unschedulable_pod("before"))
        eventually(lambda: daemon.records(namespace, reason="FailedScheduling"))
        daemon.stop()
        # No list could show this pod: only the watch's history has it.
        cluster.apply(namespace, manifests.pod("meanwhile", "exit 3"))
        cluster.wait_for_phase(namespace, "meanwhile", "Failed")
        cluster.delete(namespace, "pod/meanwhile")
        daemon.start()
        eventually(lambda: ends(daemon, namespace))

    assert ends(daemon, namespace) == [("meanwhile", "error")]
    assert len(daemon.records(namespace, pod="before", reason="FailedScheduling", count=1)) == 1
    assert not daemon.records(kind="gap")


def test_a_pod_that_vanished_beyond_the_watchs_history_ends_as_unknown(
    cluster, namespace, tmp_path
):
    with cluster.daemon(tmp_path / "archive", "-n", namespace) as daemon:
        pods = [manifests.pod(name, "sleep 600") for name in ("vanishes", "stays")]
        uid, _ = cluster.apply(namespace, *pods)
        eventually(lambda: daemon.records(namespace, uid=uid, phase="Running"), 120)
        daemon.stop()
        cluster.delete(namespace, "pod/vanishes", "--force")
        cluster.restart_api_server()
        daemon.start()
        eventually(lambda: ends(daemon, namespace))

    assert ends(daemon, namespace) == [("vanishes", "unknown")]
    [gap] = daemon.records(namespace, kind="gap", uid=uid)
    assert gap["from"] < gap["to"]


def test_a_half_open_connection_is_replaced(cluster, namespace, api_proxy, tmp_path):
    config = cluster.kubeconfig(
        f"https://127.0.0.1:{api_proxy.port}", token=cluster.token(namespace)
    )
    flags = ["--kubeconfig", config, "--watch-timeout", "2s", "-n", namespace]
    with cluster.daemon(tmp_path / "archive", *flags) as daemon:
        cluster.apply(namespace, manifests.unschedulable_pod("train"))
        eventually(lambda: daemon.records(namespace, reason="FailedScheduling"))
        api_proxy.go_silent()
        cluster.delete(namespace, "pod/train")
        eventually(lambda: ends(daemon, namespace), 60)

    assert ends(daemon, namespace) == [("train", "unschedulable")]
    assert not daemon.records(kind="gap")


def test_only_the_chosen_namespaces_are_archived(cluster, namespace, tmp_path):
    with (
        cluster.namespace() as second,
        cluster.namespace() as ignored,
        cluster.daemon(tmp_path / "archive", "-n", namespace, "-n", second) as daemon,
    ):
        for each in (ignored, namespace, second):
            cluster.apply(each, manifests.unschedulable_pod("train"))
        for each in (namespace, second):
            eventually(lambda each=each: daemon.records(each, kind="pod"))
            eventually(lambda each=each: daemon.records(each, kind="event"))

    assert {record["namespace"] for record in daemon.records()} == {namespace, second}


def test_kills_and_an_api_server_restart_during_churn_lose_and_repeat_nothing(
    cluster, namespace, tmp_path
):
    uids = []

    def churn(wave):
        pods = [manifests.pod(f"wave{wave}-{n}", f"sleep 0.{n}; exit {n % 2}") for n in range(5)]
        uids.extend(cluster.apply(namespace, *pods))
        cluster.delete_ended_pods(namespace)

    def archived_events():
        events = daemon.records(namespace, kind="event")
        return Counter((event["event_uid"], event["count"]) for event in events)

    with cluster.daemon(tmp_path / "archive") as daemon:
        for wave in range(3):
            churn(wave)
            daemon.kill()
            cluster.delete_ended_pods(namespace)
            daemon.start()
        # A pod that came and went unseen, beyond the watch's history, could have no `end`.
        eventually(lambda: all(daemon.records(namespace, uid=uid, kind="pod") for uid in uids))
        churn(3)
        cluster.restart_api_server()
        churn(4)
        eventually(lambda: daemon.records(namespace, uid=uids[-1], kind="pod"), 60)
        daemon.kill()
        daemon.start()
        cluster.delete_pods_as_they_end(namespace)

        events = cluster.get(namespace, "events")["items"]
        served = {(event["metadata"]["uid"], event.get("count") or 1) for event in events}
        eventually(lambda: served <= archived_events().keys(), 60, "every Event")
        eventually(lambda: len(daemon.records(namespace, gone=True)) >= len(uids), 60)
        eventually(lambda: len(ends(daemon, namespace)) >= len(uids))

    assert sorted(end["uid"] for end in daemon.records(namespace, kind="end")) == sorted(uids)
    assert set(archived_events().values()) == {1}
