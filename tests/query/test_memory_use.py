"""What `why` says of a container's memory, and what it must not. The limit is 8Gi."""

import pytest

from afterpod.records import Memory

GIB = 1 << 30


def run(scene, sizes, at=0, seconds=None, code=137, first=0, **counters):
    """A Job whose pod has these sizes in GiB, one a second, and then ends."""
    job = scene.job(at=at)
    pod, end = job.pod(f"train-{at}", at).start(at), at + (seconds or first + len(sizes))
    curve = tuple((first + second, int(size * GIB)) for second, size in enumerate(sizes))
    identity = {"namespace": "ml", "pod": pod.name, "uid": pod.uid, "container": "main"}
    counters |= {"curve": curve, "working_set_bytes": int(max(sizes) * GIB), "restart": 0}
    scene.add(Memory(time=scene.time(end), message="sampled", **identity, **counters))
    pod.exit(code, end, "OOMKilled" if code == 137 else None)
    job.report("Failed" if code else "Complete", end + 1).delete(end + 2)


def use_of(answer):
    return answer["pods"][0]["containers"][0]["memory"]


CLIMB = [n / 5 for n in range(1, 40)]


@pytest.mark.parametrize(
    ("sizes", "seconds", "growth", "said"),
    [
        (CLIMB, None, "climbed", "climbed steadily to 7.8 GiB, by 12 GiB a minute"),
        ([0.1] + [3 + n / 8 for n in range(39)], None, "climbed", "climbed steadily"),
        ([1] * 40, None, "jumped", "used 1 GiB about 4s before the OOM kill, so its memory jumped"),
        ([1] * 38 + [4, 7], None, "jumped", "used 1 GiB"),
        ([7.8] * 40, None, None, "used 7.8 GiB about 1s before the OOM kill."),
        ([1] * 20 + [7] * 20, None, None, "used 7 GiB"),
        ([1, 3, 5], None, None, "used 5 GiB"),  # too short to tell
        ([1] * 40, 600, None, "used 1 GiB about 9m21s before the OOM kill."),  # the reader stopped
    ],
)
def test_the_growth_before_an_oom_kill(scene, sizes, seconds, growth, said):
    run(scene, sizes, seconds=seconds)
    answer = scene.why("job/train")
    assert use_of(answer).get("growth") == growth
    assert said in " ".join(answer["notes"])
    assert "suggested_limit" not in use_of(answer)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, "2560Mi"),
        ({"peak_bytes": 7 * GIB, "cache_bytes": 5 * GIB}, "2560Mi"),
        ({"peak_bytes": 4 * GIB}, "5Gi"),  # a spike between two samples
        ({"code": 1}, None),
        ({"seconds": 600}, None),
        ({"first": 600}, None),
        ({"oom_kills": 1}, None),
    ],
)
def test_a_limit_is_suggested_only_for_a_success_that_was_sampled_throughout(scene, options, limit):
    run(scene, [2] * 20, **{"code": 0} | options)
    assert use_of(scene.why("job/train")).get("suggested_limit") == limit


@pytest.mark.parametrize(
    ("good", "bad", "limit"),
    [([12] * 20, [1] * 20, "15Gi"), ([2] * 20, [1] * 20, None), ([2] * 78, CLIMB, "20Gi")],
)
def test_after_a_kill_only_the_last_success_can_support_a_limit(scene, good, bad, limit):
    run(scene, good, code=0)
    run(scene, bad, at=100)
    answer = scene.why("job/train")
    assert use_of(answer).get("suggested_limit") == limit
    assert (f"try {limit} for main" in answer["next_step"]) == bool(limit)


def test_the_report_draws_the_curve(scene):
    run(scene, [2, 4, 6, 6])
    page = scene.ask("why", "job/train", "-o", "html").stdout
    assert '<polyline points="0,60 100,40 200,20 300,20 "/>' in page
