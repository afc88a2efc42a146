"""The cgroups here are plain folders: the test cluster has only v1 with the cgroupfs driver."""

import time

import pytest

from afterpod.records import Container, Memory, Pod
from afterpod.sources.node.cgroups import kubelet_cgroups
from afterpod.sources.node.memory_sampler import CURVE_INTERVALS, RECORD_SECONDS, MemorySampler
from support.scenes import Scene

UID = "eded8c65-6e8e-4c6e-a889-3e427565c740"
ID = "ec9ee266" * 8
_SLICE = f"pod{UID.replace('-', '_')}.slice"
_BURSTABLE = f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-{_SLICE}"
LAYOUTS = [
    f"kubepods/burstable/pod{UID}/{ID}",
    f"kubepods/pod{UID}/crio-{ID}",
    f"{_BURSTABLE}/cri-containerd-{ID}.scope",
    f"{_BURSTABLE}/crio-{ID}.scope",
    f"kubepods.slice/kubepods-{_SLICE}/docker-{ID}.scope",
    f"kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-{_SLICE}/cri-containerd-{ID}.scope",
]


def set_counters(folder, version, kills, peak):
    folder.mkdir(parents=True, exist_ok=True)
    if version == 1:
        events = f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n"
        (folder / "memory.oom_control").write_text(events)
        (folder / "memory.max_usage_in_bytes").write_text(f"{peak}\n")
    else:
        (folder / "memory.events").write_text(f"max 9\noom 7\noom_kill {kills}\noom_group_kill 0\n")
        if peak:
            (folder / "memory.peak").write_text(f"{peak}\n")


def status(state):
    containers = [Container(name="main", id=ID, restart=2, state=state)]
    return Pod(time="", namespace="ml", uid=UID, message="", phase="Running", containers=containers)


def sampling(mount):
    written = []
    sampler = MemorySampler(kubelet_cgroups(mount), written.extend)
    sampler.update(status("running"))
    return sampler, lambda: [(r.restart, r.oom_kills, r.peak_bytes) for r in written]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_kill_is_written_at_once_and_the_peak_at_the_end(tmp_path, layout, version):
    folder = tmp_path / ("memory" if version == 1 else "") / layout
    set_counters(folder.with_name(f"crio-conmon-{ID}.scope"), version, 5, 5)
    set_counters(folder, version, 0, 100)
    sampler, written = sampling(tmp_path)
    sampler.sample(0)
    assert written() == []
    set_counters(folder, version, 1, 200)
    sampler.sample(1)
    assert written() == [(2, 1, 200)]
    set_counters(folder, version, 1, 210)
    sampler.update(status("terminated"))
    assert written() == [(2, 1, 200), (2, 1, 210)]


def test_constant_kills_get_one_record_a_minute_also_on_a_kernel_with_no_peak(tmp_path):
    folder = tmp_path / LAYOUTS[0]
    set_counters(folder, 2, 0, None)
    sampler, written = sampling(tmp_path)
    for second in range(RECORD_SECONDS + 2):
        set_counters(folder, 2, second + 1, None)
        sampler.sample(second)
    assert written() == [(2, 1, None), (2, RECORD_SECONDS + 1, None)]
    sampler.close()


@pytest.mark.parametrize(
    ("version", "stats"),
    [
        (1, "cache 1\nrss 1\ntotal_cache 530\ntotal_rss {}\ntotal_rss_huge 9\ntotal_shmem 30\n"),
        (2, "anon {}\nfile 530\nshmem 30\nfile_mapped 9\nactive_file 400\n"),
    ],
)
def test_the_curve_is_bounded_keeps_a_spike_and_ends_before_the_kill(tmp_path, version, stats):
    folder, written = tmp_path / ("memory" if version == 1 else "") / LAYOUTS[0], []
    set_counters(folder, version, 0, 600)
    (folder / "memory.stat").write_text(stats.format(10))
    sampler = MemorySampler(kubelet_cgroups(tmp_path), written.extend)
    sampler.update(status("running"))
    start = time.monotonic()
    for second in range(1, 501):
        (folder / "memory.stat").write_text(stats.format(70 if second == 123 else 10))
        sampler.sample(start + second)
    set_counters(folder, version, 1, 600)
    (folder / "memory.stat").write_text(stats.format(1))
    sampler.sample(start + 501)
    sampler.close()
    record = written[-1]
    assert (record.working_set_bytes, record.cache_bytes, record.oom_kills) == (100, 500, 1)
    assert CURVE_INTERVALS / 2 <= len(record.curve) <= CURVE_INTERVALS + 1
    assert [size for _, size in record.curve if size != 40] == [100]
    assert record.curve[-1][0] in (500, 501)


def test_without_cgroups_nothing_is_written(tmp_path):
    sampler, written = sampling(tmp_path / "absent")
    sampler.sample(0)
    sampler.close()
    assert written() == []


def sampled(scene, pod, oom_kills, restart=0):
    identity = {"namespace": "ml", "pod": pod.name, "uid": pod.uid, "container": "main"}
    counters = {"restart": restart, "oom_kills": oom_kills, "peak_bytes": 7 << 30}
    scene.add(Memory(time=scene.time(5), message="sampled", **identity, **counters))


@pytest.mark.parametrize(("is_deleted", "cause"), [(False, None), (True, "deleted")])
def test_why_names_a_childs_kill_while_the_pod_lives_and_after_its_deletion(
    tmp_path, is_deleted, cause
):
    with Scene(tmp_path) as scene:
        pod = scene.pod().start()
        sampled(scene, pod, oom_kills=1)
        if is_deleted:
            pod.delete(30)
        answer = scene.why("train")
        assert (
            "limits memory=8Gi (peak with the page cache 7 GiB)" in scene.ask("why", "train").stdout
        )
    assert [entry["reason"] for entry in answer["timeline"]].count("OOMKill") == 1
    assert answer.get("cause") == cause
    assert "memory" not in answer["pods"][0]["containers"][0]  # an old record has no working set
    assert "a process in container main was OOM-killed (memory limit 8Gi)" in answer["message"]
    assert "more memory" in answer["next_step"]


def test_an_earlier_runs_kill_is_not_charged_to_the_current_run(tmp_path):
    with Scene(tmp_path) as scene:
        pod = scene.pod(restart_policy="Always").start()
        sampled(scene, pod, oom_kills=1)
        pod.exit(1, is_final=False).start(20, restart=1)
        assert "OOM" not in scene.why("train")["message"]
