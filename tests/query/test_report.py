"""`why -o html` in a real browser. AFTERPOD_SCREENSHOTS names a folder to keep pictures in."""

import os
import re

import pytest
from playwright.sync_api import sync_playwright

from support.scenes import ask, program, training


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path) as opened,
    ):
        yield opened


@pytest.fixture
def show(browser, tmp_path, request):
    """It also checks that the page fetches nothing, and that the browser has no complaint."""
    page, noise = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("console", lambda message: noise.append(message.text))
    page.on("request", lambda sent: noise.append(sent.url))
    path = tmp_path / "report.html"

    def load(result, scheme="light"):
        path.write_bytes(result.stdout_bytes)
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri())
        if folder := os.environ.get("AFTERPOD_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name}.png", full_page=True)
        return page

    yield load
    page.close()
    assert noise == [path.as_uri()]


def brightness(page, style):
    colour = page.evaluate(f"getComputedStyle(document.body).{style}")
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_one_pod(show, recorded, scheme):
    page = show(ask(recorded, "why", "train", "-n", "oom-killed", "-o", "html"), scheme)
    assert page.title() == "pod/train: oom-killed"
    assert "32Mi memory limit" in page.inner_text(".answer")
    assert (
        page.locator(".lane").count()
        == page.locator(".lane .mark.warning[title*=Exited]").count()
        == 1
    )
    contrast = brightness(page, "backgroundColor") - brightness(page, "color")
    assert contrast > 180 if scheme == "light" else contrast < -180
    assert not page.is_visible("pre.log")
    page.click(".pod summary")
    assert page.inner_text("pre.log") == "loading dataset\n"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_64_pods(show, scene, scheme):
    training(scene)
    page = show(scene.ask("why", "pytorchjob/llm", "-o", "html"), scheme)
    assert page.locator(".lane .name").all_inner_texts() == [f"llm-worker-{n}" for n in range(64)]
    assert page.inner_text(".lane.first .name") == "llm-worker-37"
    bars = page.locator(".lane .running")
    culprit, survivor = bars.nth(37).bounding_box(), bars.nth(0).bounding_box()
    line = page.locator(".grid .line").bounding_box()
    assert culprit["x"] + culprit["width"] == pytest.approx(line["x"], abs=1)
    assert survivor["x"] + survivor["width"] > line["x"] + 20
    page.click(".lane:has-text('llm-worker-5') .name")
    assert page.locator("details[open] pre.log").inner_text().endswith("remote process exited\n")
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_log_text_stays_text(show, scene):
    markup = '"></pre><img src=x onerror=alert(1)><script>document.title="x"</script>{{ 7*7 }}'
    pod = scene.pod().event(markup, markup, 0, "Warning").start()
    pod.prints(*map(str, range(2500)), f"\x1b[1m{markup}").exit(1, message=markup)
    page = show(scene.ask("why", "train", "-o", "html", "--lines", 3))
    assert page.locator("img, script").count() == 0
    assert page.inner_text("#last-lines").endswith(f"{markup}\n")
    assert markup in page.get_attribute(".lane .mark.warning", "title")
    assert "only the last 2000 lines" in page.text_content(".pod")


def test_a_job_without_pods(show, recorded):
    page = show(ask(recorded, "why", "job/train", "-n", "failedcreate-quota", "-o", "html"))
    assert "exceeded quota" in page.inner_text("#timeline")
    assert page.locator(".track .mark.warning").count() == 1
