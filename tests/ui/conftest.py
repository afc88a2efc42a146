import pytest

from support.scenes import Scene
from support.web_page import MARKUP, Ui, crashed_training, long_log


def _stage(scene):
    crashed_training(scene)
    long_log(scene, "ingest", thousands=1000)
    for at, column in ((0, "old"), (100, "new")):  # two runs of one name
        job = scene.job("etl", at, namespace="data", labels={"app": "etl"})
        pod = job.pod(f"etl-{column}", at).start(at + 1)
        pod.prints("reading [1/2]", "a" * 60 + "!", f"ValueError: the {column} input", at=at + 2)
        pod.exit(1, at + 5)
        job.report("Failed", at + 6, "BackoffLimitExceeded").delete(at + 7)
    scene.pod("greedy", namespace="data").start().prints("loading").exit(137, reason="OOMKilled")
    refused = scene.job("refused", namespace="data")
    scene.event(refused.reference, "FailedCreate", "exceeded quota", 1, "Warning", namespace="data")
    scene.pod("markup", namespace="web").start().event(MARKUP, MARKUP, 1, "Warning").prints(
        "10%\r100%", f"\x1b[1mValueError: {MARKUP}\u202e"
    ).exit(1).gap("rotated")
    scene.live = scene.pod("live", namespace="web").start().prints("first")
    scene.commit()


@pytest.fixture(scope="package")
def ui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui")
    with Scene(folder / "archive") as scene:
        _stage(scene)
        with Ui(folder, "--archive", scene.root) as running:
            running.scene = scene
            yield running
