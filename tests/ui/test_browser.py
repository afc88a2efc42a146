"""`afterpod ui` in a real browser."""

import pytest
from playwright.sync_api import expect

from support.api_server import http_server
from support.web_page import ERROR, MARKUP, line, press


def numbers(page):
    texts = page.locator("#log .text").all_text_contents()
    return [int(text.removeprefix("line ")) for text in texts]


def test_from_the_failures_to_the_error_line_of_a_64_pod_job(page):
    page.get_by_role("link", name="Failures").click()
    page.get_by_label("Namespace").fill("ml")
    press(page, "Enter")
    assert page.locator(".consequence .count b").inner_text() == "63"
    page.get_by_role("link", name=ERROR).click()
    expect(page.locator(".lane")).to_have_count(64)
    assert page.inner_text(".lane.first .name") == "llm-worker-37"
    assert page.locator(".lane.first .running").bounding_box()["width"] > 100
    assert "PyTorchJobFailed" in page.inner_text("#timeline")
    page.get_by_role("link", name="Open the log at the error").click()
    expect(page.locator(".line.error .text")).to_have_text(ERROR)
    expect(page.locator(".line.error")).to_be_in_viewport()
    with page.expect_navigation():
        page.get_by_label("Pod", exact=True).select_option("")
    expect(page.locator(".line.error")).to_be_in_viewport()
    assert page.inner_text(".line.error .from") == "llm-worker-37"


def test_a_runs_page_draws_the_memory_climbing_to_its_limit(page):
    page.goto("why?target=greedy")
    expect(page.locator("main")).to_contain_text("climbed steadily")
    chart = page.get_by_role("img", name="Memory of main over time")
    expect(chart).to_be_visible()
    expect(page.locator(".memory figcaption")).to_contain_text("Dashed: the limit, 8 GiB")
    curve, limit = chart.locator("polyline"), chart.locator(".limit")
    for drawn in (curve, limit):
        assert drawn.evaluate("each => getComputedStyle(each).stroke") != "none"
    whole, box = chart.bounding_box(), curve.bounding_box()
    assert box["width"] > 0.8 * whole["width"] > 200
    assert box["height"] > 0.7 * whole["height"]
    assert abs(box["y"] - limit.bounding_box()["y"]) < 0.1 * whole["height"]


def test_through_a_log_of_a_million_lines(page):
    page.goto("logs?target=ingest")
    expect(page.locator(".line.error")).to_be_in_viewport()
    expect(line(page, "line 999999")).to_be_in_viewport()
    press(page, "g")
    expect(line(page, "line 0")).to_be_in_viewport()
    page.get_by_label("Go to a time").fill("00:08:22")
    press(page, "Enter")
    expect(page.locator(".anchor .text")).to_have_text("line 500000")

    def scroll(side, to_reach):
        page.evaluate(f"document.getElementById('{side}').scrollIntoView()")
        expect(line(page, f"line {to_reach}")).to_be_attached()

    for last in range(500_749, 504_750, 500):
        scroll("later", last)
    assert numbers(page) == list(range(500_750, 504_750))  # the first pages were dropped
    expect(line(page, "line 504249")).to_be_in_viewport()
    scroll("earlier", 500_250)
    assert numbers(page) == list(range(500_250, 504_250))
    expect(line(page, "line 500750")).to_be_in_viewport()

    page.get_by_label("regex").check()
    page.focus("#log")
    page.keyboard.press("/")
    page.keyboard.type(r"^LINE 200\d{3}$")  # past what one request searches
    press(page, "Enter")
    expect(page.locator("#log mark").first).to_have_text("line 200000")
    page.click(".line a")
    expect(line(page, "line 199999")).to_be_in_viewport()
    page.reload()
    expect(page.locator(".anchor .text")).to_have_text("line 200000")


def test_by_keyboard_to_a_download(page):
    page.goto("./?selector=app%3Detl")
    page.keyboard.press("?")
    expect(page.locator("#keys")).to_be_visible()
    for key in ("Escape", "j", "j", "k"):
        page.keyboard.press(key)
    press(page, "Enter")
    press(page, "e")
    assert page.inner_text(".line.error .text") == "ValueError: the new input"
    with page.expect_download() as started:
        page.keyboard.press("d")
    assert started.value.suggested_filename == "etl-new.log"
    expected = f"reading [1/2]\n{'a' * 60}!\nValueError: the new input\n"
    assert started.value.path().read_text() == expected
    press(page, "u")
    assert page.title().startswith("job/etl: error")


def test_following_shows_new_lines_and_late_ones(page, ui):
    page.goto("logs?target=live")
    press(page, "f")
    expect(page.locator("#log .text")).to_have_text(["first"])
    ui.scene.live.prints(*(f"new {n}" for n in range(100)), at=50)
    ui.scene.commit()
    expect(line(page, "new 99")).to_be_in_viewport()
    ui.scene.live.prints(MARKUP, at=20)
    ui.scene.commit()
    expect(line(page, MARKUP)).to_be_in_viewport()
    assert page.locator(".line").count() == 102


@pytest.mark.parametrize(
    "path", ["/?namespace=web", "/why?target=markup", "/logs?target=markup&q=<img"]
)
def test_text_stays_text_in_light_and_dark_and_on_a_narrow_screen(page, path):
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(f".{path}")
    assert f"ValueError: {MARKUP}\\u202e" in page.inner_text("main")
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    colour = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(colour) == "rgb(255, 255, 255)"
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) == "rgb(18, 22, 27)"


def test_another_port_gets_no_cookie_and_an_old_bookmark_still_opens(browser, ui):
    with browser.new_page() as page, http_server(lambda _: (200, b"a notebook")) as other:
        page.goto(ui.url)
        page.goto(other.url)
        assert "Cookie" not in other.requests[0].headers
        for earlier in "", "/~earlier":
            page.goto(f"{ui.origin}{earlier}/why?target=greedy", wait_until="commit")
            page.wait_for_url(f"{ui.origin}{ui.root}/why?target=greedy")
            assert "oom-killed" in page.inner_text("main")
