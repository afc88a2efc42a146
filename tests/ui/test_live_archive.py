"""The page in a real browser, while the archive is being written. Each test has its namespace."""

from playwright.sync_api import expect

from afterpod.runtime import times
from support.scenes import Scene
from support.web_page import line, press

DAY = 86400


def failed_job(scene, name, at, *texts, namespace, code=1):
    job = scene.job(name, at, namespace=namespace)
    pod = job.pod(f"{name}-{at}", at).start(at + 1).prints(*texts, at=at + 2).exit(code, at + 5)
    job.report("Failed" if code else "Complete", at + 6).delete(at + 7)
    return pod


def numbered(word, count):
    return [f"{word} {n}" for n in range(count)]


def scroll_to(page, side, text):
    page.evaluate(f"document.getElementById('{side}').scrollIntoView()")
    expect(line(page, text)).to_be_attached()


def follow_link(page, name, **options):
    with page.expect_navigation():
        page.get_by_role("link", name=name, **options).first.click()


def go_to(page, time):
    page.get_by_label("Go to a time").fill(time)
    press(page, "Enter")


def test_a_log_stays_with_its_run_and_its_address_when_the_job_is_resubmitted(page, ui):
    failed_job(ui.scene, "fit", 0, *numbered("old", 1400), "KeyError: 'x'", namespace="again")
    ui.scene.commit()
    page.goto("logs?target=job/fit&namespace=again&at=start")
    failed_job(ui.scene, "fit", 100, *numbered("new", 600), namespace="again", code=0)
    ui.scene.commit()
    address = page.url
    scroll_to(page, "later", "old 999")
    scroll_to(page, "later", "KeyError: 'x'")
    assert ("new 0" not in page.inner_text("#log"), page.url) == (True, address)

    line(page, "old 700").evaluate("line => line.scrollIntoView({block: 'center'})")
    press(page, "u")
    assert page.inner_text("#later-run").endswith("00:01:40 UTC succeeded.")
    page.go_back()
    expect(line(page, "old 700")).to_be_in_viewport()
    page.reload()
    expect(line(page, "old 0")).to_be_in_viewport()

    page.get_by_label("Search", exact=True).fill("old 300")
    press(page, "Enter")
    follow_link(page, "00:00:02.300")
    hit = page.url
    scroll_to(page, "later", "old 1000")
    press(page, "u")
    page.go_back()
    assert page.url == hit
    expect(page.locator(".anchor .text")).to_have_text("old 300")
    expect(page.locator(".anchor")).to_be_in_viewport()


def test_seven_tabs_follow_one_run_until_it_fails(page, ui):
    job = ui.scene.job("tail", namespace="tabs")
    pod = job.pod("tail-0").start().prints("needle", *numbered("step", 600))
    ui.scene.commit()
    path = "logs?target=job/tail&namespace=tabs&follow=1"
    others = [page.context.new_page() for _ in range(6)]
    for tab in (*others, page):
        tab.goto(path)
    pod.prints("step 600", at=5)
    ui.scene.commit()
    for tab in (*others, page):
        expect(line(tab, "step 600")).to_have_count(1)
    for tab in others:
        tab.close()
    expect(page.locator("h1 .badge")).to_have_text("unfinished")
    second = job.pod("tail-2", 5).start(5).prints(*numbered("burst", 4100), at=5, step=0)
    ui.scene.commit()
    expect(line(page, "burst 4099")).to_be_in_viewport()
    assert page.inner_text("#status") == ""
    second.exit(0, 6)

    pod.prints("KeyError: 'x'", at=6).exit(1, 7)
    job.report("Failed", 8).delete(9)
    ui.scene.job("tail", 20, namespace="tabs").pod("tail-1", 20).start(21).prints("other", at=22)
    ui.scene.commit()
    expect(page.locator("h1 .badge")).to_have_text("error")
    pod.prints("late", at=6.5)
    ui.scene.commit()
    expect(page.locator("#log .text").last).to_have_text("late")
    assert line(page, "other").count() == line(page, "needle").count() == 0
    page.get_by_label("Search", exact=True).fill("needle")
    press(page, "Enter")
    expect(page.locator("#log .text")).to_have_text(["needle"])


def test_going_to_a_time_in_a_log_that_crosses_midnight(page, ui):
    pod = ui.scene.pod("night", DAY - 1200, namespace="night").start(DAY - 1200)
    pod.prints(*numbered("second", 1800), at=DAY - 1200, step=1).exit(0, DAY + 600)
    ui.scene.commit()
    page.goto("logs?target=night&namespace=night&at=start")
    expect(page.locator("#day")).to_have_text("2026-01-01")
    for time, second in (("00:01", 1260), ("00:05", 1500), ("23:58:30", 1110)):
        go_to(page, time)
        expect(page.locator(".anchor .text")).to_have_text(f"second {second}")
    line(page, "second 1300").scroll_into_view_if_needed()
    expect(page.locator("#day")).to_have_text("2026-01-02")
    go_to(page, "03:00")
    assert "is after the last line, at 2026-01-02 00:09:59" in page.inner_text("#notices")


def test_a_card_opens_the_failure_that_it_names(page, ui):
    cuda = "RuntimeError: CUDA out of memory. Tried to allocate {} GiB"
    for at in range(0, 50, 10):
        failed_job(ui.scene, f"try{at}", at, cuda.format(at), namespace="cards")
    sweep = ui.scene.job("sweep", 100, namespace="cards")
    for at, error in enumerate(["ValueError: loss is NaN"] * 2 + [cuda.format(99)], 102):
        sweep.pod(f"sweep-{at}", 100).start(101).prints(error, at=at).exit(1, at + 1)
    sweep.report("Failed", 110)
    ui.scene.commit()
    for error in (cuda.format(99), "ValueError: loss is NaN"):
        page.goto("./?namespace=cards")
        follow_link(page, error)
        assert page.inner_text(".answer") == error
    page.go_back()
    for _ in range(5):  # three runs, the fold with the others, and the next card
        page.keyboard.press("j")
    expect(page.locator(".card").nth(1).locator("li a")).to_be_focused()
    follow_link(page, "log", exact=True)
    assert page.inner_text(".line.error .text") == cuda.format(99)


def test_two_clusters_are_told_apart(page, ui):
    for at, cluster in enumerate(("east", "west")):
        with Scene(ui.scene.root, cluster, cluster) as scene:
            failed_job(scene, "twin", at, f"KeyError: '{cluster}'", namespace="twins")
    for path in ("./", "pods"):
        page.goto(f"{path}?namespace=twins")
        assert all(f"{each} / twins" in page.inner_text("main") for each in ("east", "west"))
    page.get_by_label("Cluster").fill("east")
    press(page, "Enter")
    page.get_by_label("Open a workload").fill("job/twim")
    press(page, "Enter")
    assert "404" in page.complaints.pop()
    follow_link(page, "job/twin")
    assert page.inner_text(".answer") == "KeyError: 'east'"


def test_lists_show_their_filters_and_repeat_no_row_while_pods_arrive(page, ui):
    recent = times.seconds_between(ui.scene.start, times.now()) - 600
    for at in range(201):
        ui.scene.pod(f"p{at}", recent + at, namespace="busy")
    ui.scene.pod("old", namespace="busy").start().exit(137, reason="OOMKilled")
    ui.scene.pod("new", recent - 9, namespace="busy").start(recent - 8).exit(1, recent - 7)
    ui.scene.commit()
    page.goto("pods?namespace=busy")
    ui.scene.pod("arrives", recent + 300, namespace="busy")
    ui.scene.commit()
    follow_link(page, "Next")
    assert page.locator("#pods [data-item]").all_inner_texts() == ["p0", "new"]

    page.goto("./?namespace=busy&cause=oom-killed")
    expect(page.locator(".card li")).to_have_text(["busy / old"])
    page.get_by_label("Labels").fill("app=x")
    page.get_by_label("Until").fill("now")
    press(page, "Enter")
    expect(page.locator(".chips [aria-current]")).to_have_text("oom-killed 0")
    page.go_back()
    expect(page.locator(".card")).to_have_count(1)
    for box in ("Labels", "Until"):
        expect(page.get_by_label(box)).to_have_value("")
    follow_link(page, "busy / old")
    assert "Open the log" not in page.inner_text(".actions")


def test_every_run_of_a_name_can_be_reached(page, ui):
    for run in range(33):
        failed_job(ui.scene, "daily", run * 100, f"KeyError: {run}", namespace="runs")
    ui.scene.commit()
    page.goto("why?target=job/daily&namespace=runs")
    assert page.locator("#later-run").count() == 0
    follow_link(page, "Earlier runs")
    follow_link(page, "2026-01-01 00:00:00")
    assert page.inner_text(".answer") == "KeyError: 0"
    assert page.locator("#other-runs a").count() == 30
    follow_link(page, "The run of")
    assert page.inner_text(".answer") == "KeyError: 32"


def test_one_line_among_many_of_its_time_is_found_as_the_error_and_by_a_search(page, ui):
    pod = ui.scene.pod("burst", namespace="burst").start()
    pod.prints(*numbered("row", 1200), "x" * 20_000 + " far needle", "KeyError: 'x'", step=0)
    pod.exit(1, 3)
    ui.scene.pod("later", namespace="burst").start().prints(*numbered("row again", 5), at=3)
    ui.scene.commit()
    page.goto("logs?target=burst&namespace=burst")
    expect(page.locator(".line.error .text")).to_have_text(["KeyError: 'x'"])
    expect(page.locator(".line.error")).to_be_in_viewport()

    page.goto("pods?namespace=burst&since=all")
    press(page, "s")
    page.get_by_label("Text").fill("row")
    press(page, "Enter")
    assert "the first 1,200 matching lines" in page.inner_text("#ending")
    follow_link(page, "Search on from")
    assert page.locator("#hits .text").all_inner_texts() == numbered("row again", 5)
    page.goto("search?namespace=burst&since=all&regex=1&q=row 900|needle")
    expect(page.locator("#hits mark")).to_have_text(["row 900", "needle"])
    follow_link(page, "2026-01-01 00:00:02")
    expect(page.locator(".anchor .text")).to_have_text("row 900")


def test_attempts_and_long_names_leave_room_for_the_message(page, ui, tmp_path):
    namespace, name = "a-long-namespace-" + "n" * 40, "a-long-name-" + "x" * 45
    job = ui.scene.job(name, namespace=namespace)
    for at in (0, 20):
        pod = job.pod(f"{name}-0", at).start(at + 1).prints("KeyError: 'x'", at=at + 2)
        pod.exit(1, at + 3).delete(at + 4)
    ui.scene.commit()
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"logs?target=job/{name}&namespace={namespace}")
    assert page.locator(".from").all_text_contents() == [f"{name}-0 #0", f"{name}-0 #1"]
    assert page.locator(".text").first.bounding_box()["x"] < 450
    page.goto(f"pods?namespace={namespace}")
    expect(page.locator("td.long").first).to_be_in_viewport(ratio=1)

    saved = ui.scene.ask("why", f"job/{name}", "-n", namespace, "-o", "html").stdout
    with page.context.new_page() as phone:
        phone.set_viewport_size({"width": 380, "height": 5000})
        phone.set_content(saved)
        expect(phone.locator("#timeline td.long").first).to_be_in_viewport(ratio=1)
