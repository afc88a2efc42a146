import pytest
from playwright.sync_api import expect, sync_playwright

from afterpod.records import Memory
from support.scenes import Scene, program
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
    greedy = scene.pod("greedy", namespace="data").start().prints("loading")
    curve = tuple((second, (second + 1) * 800 << 20) for second in range(10))
    sampled = {"curve": curve, "working_set_bytes": curve[-1][1], "message": "sampled"}
    run = {"namespace": "data", "pod": "greedy", "uid": greedy.uid, "container": "main"}
    scene.add(Memory(time=scene.time(10), restart=0, **run, **sampled))
    greedy.exit(137, reason="OOMKilled")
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


@pytest.fixture(scope="module")
def browser():
    """No longer than a module, since Playwright keeps an event loop running in this thread."""
    path = program("chromium")
    expect.set_options(timeout=90_000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path) as opened,
    ):
        yield opened


@pytest.fixture
def page(browser, ui):
    """It also checks that nothing comes from elsewhere, and that the browser has no complaint."""
    profile, complaints, requests = browser.new_context(base_url=f"{ui.origin}{ui.root}/"), [], []
    profile.set_default_timeout(90_000)
    page = profile.new_page()
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda sent: requests.append(sent))
    page.complaints = complaints
    page.goto(f"/pods?namespace=web&token={ui.token}")
    assert page.url == f"{ui.origin}{ui.root}/pods?namespace=web"
    yield page
    profile.close()
    assert complaints == []
    assert all(sent.url.startswith(f"{ui.origin}/") for sent in requests)
    assert not any(sent.headers.get("referer") for sent in requests)
