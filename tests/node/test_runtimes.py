"""Docker, CRI-O and bind-mounted log folders. The two runtimes' files are imitated."""

import os
import subprocess
import time
import uuid

import pytest

from afterpod.runtime import times
from afterpod.sources.node import mounts
from afterpod.sources.node.container_run import PARTIAL_LINE_SECONDS
from support.api_server import http_server, pod_watch, write_kubeconfig
from support.node import IN_A_POD, DockerRun, Node, messages, numbered, verdicts
from support.product import AFTERPOD, Daemon, afterpod, eventually


def verdicts_of(run, daemon):
    return eventually(lambda: run.verdicts(daemon), what="a seal or a gap")


def doctor(node, *flags):
    argv = ["doctor", "--no-cluster", "--archive", node.archive, "--node-logs", node.pods, *flags]
    return " ".join(afterpod(*argv, check=False).stdout.split())


def test_dockers_logs_are_read_across_rotations_and_a_restart_and_sealed(node):
    # The lines are so long that only their times, which Docker writes last, tell the files apart.
    lines = ["x" * 2000, 'é \x1b[0m "quoted"']
    with node.daemon("--docker-logs", node.docker) as daemon:
        runs = [
            DockerRun(node, "plain", max_size="10m", max_file=3).announce(),
            DockerRun(node, "gzip", max_size="10m", max_file=3, compress="true").announce(),
        ]
        for rotations in range(1, 5):
            for run in runs:
                run.print(*lines)
                run.wait_for(daemon, lines * rotations)
                run.rotate()
        for run in runs:
            run.print("y" * 16384, end="")
            run.print("between", stream="stderr")
            eventually(lambda run=run: "between" in run.messages(daemon))
            run.wait_until_held()
    for run in runs:
        run.rotate()
        run.print("end")
    with daemon:
        for run in runs:
            eventually(lambda run=run: "end" in "".join(run.messages(daemon)))
            run.remove()
            assert verdicts_of(run, daemon) == ["seal"]
            found = daemon.records("ml", kind="log", uid=run.uid, stream="stdout")
            text = "".join(line["message"] + "\n" * (not line.get("partial")) for line in found)
            assert text.splitlines() == [*lines * 4, "y" * 16384 + "end"]
            assert run.messages(daemon).count("between") == 1
        eventually(lambda: not node.held(), what="their release")


def test_a_docker_log_is_sealed_only_if_no_file_can_be_missing(node):
    cases = {  # the logging options, the rotations before afterpod starts, and the result
        "never-rotated": ({}, 0, "seal"),
        "room-for-more": ({"max_size": "10m", "max_file": 3}, 1, "seal"),
        "no-room": ({"max_size": "10m", "max_file": 3}, 3, "rotated-away"),
        "about-to-rotate": ({"max_size": "10", "max_file": 3}, 1, "unproven"),
        "one-file": ({"max_size": "10m"}, 1, "unproven"),
        "unknown-options": ({}, 0, "unproven"),
    }
    runs = {pod: DockerRun(node, pod, **case[0]).announce() for pod, case in cases.items()}
    runs["unknown-options"].path.with_name("hostconfig.json").unlink()
    for pod, run in runs.items():
        for _ in range(cases[pod][1]):
            run.print("earlier")
            run.rotate()
        run.print("last")
    quiet, replaced = (DockerRun(node, pod, max_size="10m").announce() for pod in "ab")
    with node.daemon("--docker-logs", node.docker) as daemon:
        quiet.print("last")
        replaced.print("first")
        replaced.wait_for(daemon, ["first"])
        replaced.rotate()
        replaced.print("last")
        for run in (*runs.values(), quiet, replaced):
            eventually(lambda run=run: "last" in run.messages(daemon))
            run.remove()
        found = {pod: verdicts_of(run, daemon) for pod, run in runs.items()}
        assert found == {pod: [case[2]] for pod, case in cases.items()}
        assert verdicts_of(quiet, daemon) == ["seal"]
        assert "seal" not in verdicts_of(replaced, daemon)
    assert replaced.messages(daemon) == ["first", "last"]


def test_no_link_leads_out_of_dockers_folder(node, tmp_path):
    runs = [DockerRun(node, pod) for pod in ("folder", "file", "elsewhere", "good")]
    for run in runs:
        run.print(run.link.parts[-3].split("_")[1])
        run.exit()
    folder, file, elsewhere, good = runs
    folder.path.parent.symlink_to(folder.path.parent.rename(tmp_path / "folder"))
    file.path.symlink_to(file.path.rename(tmp_path / "file"))
    (tmp_path / "other").mkdir()
    moved = elsewhere.path.parent.rename(tmp_path / "other" / elsewhere.path.parent.name)
    elsewhere.path = moved / elsewhere.path.name
    for run in runs:
        run.announce()
    with node.daemon("--docker-logs", node.docker) as daemon:
        good.wait_for(daemon, ["good"])
    assert messages(daemon, "*") == ["good"]
    assert "seal" not in verdicts(daemon, "ml")


def test_doctor_names_the_setting_for_dockers_folder(node):
    DockerRun(node).announce().exit()
    report = doctor(node)
    assert f"pass --docker-logs {node.docker} " in report
    assert f"set nodes.dockerFolder to {node.docker.parent})" in report
    assert "can be held" in doctor(node, "--docker-logs", node.docker)


def test_a_line_that_pauses_stays_whole_even_across_a_restart(node):
    with node.daemon() as daemon:
        run, bar = node.start(), node.start("bar")
        run.print("Loading the model... ", mark="P")
        time.sleep(PARTIAL_LINE_SECONDS / 2)
        bar.print("\r10%", mark="P")
        bar.wait_for(daemon, ["\r10%"])
    with daemon:
        run.print("done")
        run.wait_for(daemon, ["Loading the model... done"])


def pod_with(run, name, restarts=0, phase="Pending", **state):
    status = {"name": "main", "restartCount": restarts, "state": state}
    if "waiting" not in state:
        status["containerID"] = f"cri-o://{restarts}{uuid.UUID(run.uid).hex}"
    metadata = {"name": name, "namespace": "ml", "uid": run.uid, "creationTimestamp": times.now()}
    return {
        "metadata": metadata,
        "spec": {"nodeName": "node-1", "restartPolicy": "Never", "containers": [{"name": "main"}]},
        "status": {"phase": phase, "containerStatuses": [status]},
    }


def test_a_container_that_cri_o_could_not_create_does_not_block_the_seal(node, tmp_path):
    failed = {"reason": "CreateContainerError", "message": "container create failed: no such file"}
    other = {"reason": "CreateContainerError", "message": "context deadline exceeded"}
    flags = ["--node-logs", node.pods, "--node", "node-1", "--kubeconfig", tmp_path / "config"]
    with pod_watch(tmp_path / "config") as send, Daemon(node.archive, *flags) as daemon:
        never, later, unknown = (node.start(pod) for pod in ("never", "later", "unknown"))
        waiting = {
            never: pod_with(never, "never", waiting=failed),
            later: pod_with(later, "later", waiting=failed),
            unknown: pod_with(unknown, "unknown", waiting=other),
        }
        for run, pod in waiting.items():
            run.wait_until_held()
            run.exit()
            send(pod)
        # Kubelet numbers the next attempt after the files that it finds.
        second, started = node.start("later", uid=later.uid, restart=1), times.now()
        assert verdicts_of(later, daemon) == ["seal"]
        second.print(*numbered(2))
        second.wait_for(daemon, numbered(2))
        second.exit()
        ending = {"exitCode": 0, "startedAt": started, "finishedAt": times.now()}
        send(pod_with(later, "later", 1, "Succeeded", terminated=ending))
        assert verdicts_of(second, daemon) == ["seal"]
        for run in (never, unknown):
            waiting[run]["metadata"]["deletionTimestamp"] = times.shifted(times.now(), 60)
            send(waiting[run], "DELETED")
            run.remove()
        assert verdicts_of(unknown, daemon) == ["unproven"]
        eventually(lambda: not node.held(), what="their release")
    assert never.verdicts(daemon) == []


def test_a_reader_in_a_pod_seals_only_the_runs_whose_end_it_watched(node, tmp_path):
    flags = "--node-logs", node.pods, "--node", "node-1", "--kubeconfig", tmp_path / "config"
    daemon = Daemon(node.archive, *flags, command=IN_A_POD)
    with pod_watch(tmp_path / "config") as send:
        runs = {name: node.start(name) for name in ("unseen", "closing", "watched")}
        started = times.now()

        def report_end(name, finished):
            ending = {"exitCode": 1, "startedAt": started, "finishedAt": finished}
            send(pod_with(runs[name], name, 0, "Failed", terminated=ending))

        with daemon:
            for name, run in runs.items():
                send(pod_with(run, name, 0, "Running", running={"startedAt": started}))
                run.print("step 1")
            eventually(lambda: len(messages(daemon, "ml")) == len(runs))
            runs["closing"].print("step 2")
            runs["closing"].exit()  # containerd stops, and loses what is printed next
            finished = {"closing": times.now()}
            runs["closing"].wait_for(daemon, ["step 1", "step 2"])
        runs["unseen"].print("step 2")
        runs["unseen"].exit()
        finished["unseen"] = times.now()
        for name in finished:  # containerd is back
            runs[name].reopen()
            runs[name].exit()
        with daemon:
            finished["watched"] = times.now()
            runs["watched"].exit()
            for name in runs:
                report_end(name, finished[name])
            found = {name: verdicts_of(run, daemon) for name, run in runs.items()}
    assert found == {"unseen": ["unproven"], "closing": ["unproven"], "watched": ["seal"]}


def test_an_excluded_pods_lines_are_not_archived_while_the_watch_is_down(node, tmp_path):
    private, public = node.start("private"), node.start("public")
    pods = [pod_with(private, "private", running={}), pod_with(public, "public", running={})]
    pods[0]["metadata"]["annotations"] = {"fluentbit.io/exclude": "true"}
    for run in (private, public):
        run.print("a line")

    def answer(request):
        if len(server.requests) <= 3:
            return 503, {}
        if "watch" in request.fields:
            return 200, None
        return 200, {"metadata": {"resourceVersion": "1"}, "items": pods}

    with http_server(answer) as server:
        write_kubeconfig(tmp_path / "config", server.url)
        flags = "--node-logs", node.pods, "--node", "node-1", "--kubeconfig", tmp_path / "config"
        with Daemon(node.archive, *flags) as daemon:
            public.wait_for(daemon, ["a line"])
            assert verdicts_of(private, daemon) == ["excluded"]
    assert private.messages(daemon) == []


def test_an_excluded_pods_lines_are_not_archived_while_the_watch_lags(node, tmp_path):
    events, probes = [], []

    def answer(request):
        if request.fields.get("limit") == "1":  # the reader asks how far the cluster is
            probes.append(request)
            return 200, {"metadata": {"resourceVersion": "3"}}
        if "watch" not in request.fields:  # a list lags as the watch does
            return 200, {"metadata": {"resourceVersion": "3" if probes and not events else "1"}}
        time.sleep(0.3)
        # The watch delivers only after the reader's short wait for both pods has run out.
        return 200, events.pop(0) if events and len(probes) > 1 else {
            "type": "BOOKMARK",
            "object": {},
        }

    with http_server(answer) as server:
        write_kubeconfig(tmp_path / "config", server.url)
        flags = "--node-logs", node.pods, "--node", "node-1", "--kubeconfig", tmp_path / "config"
        with Daemon(node.archive, *flags) as daemon:
            private, unlisted = node.start("private"), node.start("unlisted")
            pod = pod_with(private, "private", running={})
            pod["metadata"] |= {"annotations": {"fluentbit.io/exclude": "true"}}
            events.append({"type": "ADDED", "object": pod})
            events.append({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "3"}}})
            for run in (private, unlisted):
                run.print("a line")
            unlisted.wait_for(daemon, ["a line"])
            assert verdicts_of(private, daemon) == ["excluded"]
    assert private.messages(daemon) == []


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize("is_over", [False, True], ids=["not yet opened", "already closed"])
def test_a_new_file_that_is_found_without_a_writer_counts_as_watched(
    node, tmp_path, is_new, is_over
):
    flags = "--node-logs", node.pods, "--node", "node-1", "--kubeconfig", tmp_path / "config"
    with (
        pod_watch(tmp_path / "config") as send,
        Daemon(node.archive, *flags, command=IN_A_POD) as daemon,
    ):
        run, now = Node(tmp_path / "elsewhere").start(), times.now()
        if is_over:
            run.print("a line")
        run.exit()
        os.utime(run.path, (time.time() + (25 if is_new else -60),) * 2)
        folder = run.path.parents[1]
        run.path = folder.rename(node.pods / folder.name) / run.path.relative_to(folder)
        run.wait_until_held()
        node.start("later").wait_until_held()  # so it has finished looking at the first
        if not is_over:
            run.reopen()
            run.print("a line")
            run.exit()
        ending = {"exitCode": 1, "startedAt": now, "finishedAt": now}
        send(pod_with(run, "train", 0, "Failed", terminated=ending))
        assert verdicts_of(run, daemon) == ["seal" if is_new else "unproven"]
    assert run.messages(daemon) == ["a line"]


def test_a_bind_mounted_folder_is_held_through_its_original(node, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a bind mount needs root")
    (bound := tmp_path / "var log" / "pods").mkdir(parents=True)
    mount = 'mount --bind "$0" "$1" && shift && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, node.pods, bound, *AFTERPOD]
    with Daemon(node.archive, "--no-cluster", "--node-logs", bound, command=command) as daemon:
        run = node.start()
        run.wait_until_held()
    run.print("while it was down")
    run.remove()
    with daemon:
        run.wait_for(daemon, ["while it was down"])


@pytest.mark.parametrize(
    ("root", "advice"),
    [
        ("/pods", "--node-logs DIR/pods (in the chart, set nodes.logFolder to DIR)"),
        ("/", "podLogsDir"),
    ],
)
def test_the_fix_for_a_folder_from_another_disk_names_the_disk(tmp_path, monkeypatch, root, advice):
    table = tmp_path / "mountinfo"
    table.write_text(f"9 1 9:127 {root} {tmp_path} rw shared:1 - xfs /dev/md127 rw\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", table)
    assert mounts.linkable_path(tmp_path) == tmp_path
    fix = mounts.cross_mount_fix(tmp_path)
    assert advice in fix
    assert "/dev/md127" in fix
