"""What `afterpod ui` answers over HTTP: its guards, filters, links and error pages."""

import html
import re
import sys

import pytest
import urllib3

from support.web_page import Ui, text_of

PATHS = ["/", "/why?target=live", "/logs?target=live", "/logs/download?target=live", "/nothing"]


@pytest.mark.parametrize("path", [*PATHS, "/search?q=a"])
def test_a_page_needs_the_token_and_a_loopback_host(ui, path):
    wrong = {"Cookie": ui.cookie["Cookie"][:-1]}
    embedded = ui.cookie | {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}
    for headers in ({}, wrong, embedded):
        refused = ui.get(path, headers)
        assert (refused.status, "needs its token" in text_of(refused)) == (401, True)
    for host in ("example.test", "127.0.0.1.example.test:80", "unix:x", ""):
        assert ui.get(path, ui.cookie | {"Host": host}).status == 403


def test_a_page_can_only_be_read(ui):
    assert urllib3.request("POST", f"{ui.origin}{ui.root}/pods", headers=ui.cookie).status == 405


def test_the_cookie_alone_opens_no_page_and_reveals_no_path(ui):
    for root in "", ui.root[:-1]:
        refused = urllib3.request("GET", f"{ui.origin}{root}/pods", headers=ui.cookie)
        assert (refused.status, ui.root.encode() in refused.data) == (401, False)


@pytest.mark.parametrize(
    "path",
    [
        *PATHS[:3],
        "/pods",
        "/nothing",
        "/?cause=evicted",
        "/why",
        "/search?q=first&since=all",
        "/report?since=all",
    ],
)
def test_every_link_is_under_the_sessions_path(ui, path):
    links = re.findall(r'(?:href|action|data-follow)="(/[^"]*)', ui.get(path).data.decode())
    assert {link.split("/")[1] for link in links} == {ui.root[1:]}


def test_the_token_becomes_a_cookie_and_is_in_no_page(ui):
    for token in ("", "%C3%A9", ui.token[:-1]):
        assert ui.get(f"/?token={token}", {}).status == 401
    opened = ui.get(f"/?namespace=data&token={ui.token}", {"Host": "localhost:9"})
    assert opened.status == 200
    assert opened.headers["Set-Cookie"].startswith(
        f"afterpod={ui.token}; Path={ui.root}/; HttpOnly"
    )
    assert opened.headers["Referrer-Policy"] == "no-referrer"
    assert "default-src 'none'; script-src 'self';" in opened.headers["Content-Security-Policy"]
    assert ui.token.encode() not in opened.data
    for name in ("ui_frame.html", "..%2Fwhy_html.py", "a/b"):
        assert ui.get(f"/static/{name}", {}).data == b""


@pytest.mark.parametrize(
    ("query", "shown", "hidden"),
    [
        ("namespace=data", "4 failed, for 4 reasons, in the whole archive", "llm"),
        ("namespace=+data+&cause=oom-killed", "greedy", "job/etl"),
        ("namespace=data&cause=never-created", "data / job/refused", "greedy"),
        ("selector=app%3Detl&since=2026-01-01T00:01:00Z", "the new input", "the old input"),
        ("selector=app%3Detl&until=2026-01-01T00:01:00Z", "the old input", "the new input"),
        ("namespace=data&since=2026-01-01&until=2026-01-01", "greedy", "No failure"),
        ("selector=app%3Detl&since=2026-01-01+00:01:00+UTC&until=now", "new input", "old input"),
        ("selector=app%3Detl&until=2026-01-01+0:00", "the old input", "the new input"),
        ("namespace=data&until=3m20s+ago", "greedy", "show older"),
        ("namespace=data&cause=evicted", "evicted 0", "greedy"),
        ("namespace=data&since=1h", "No failure matches these filters", "greedy"),
    ],
)
def test_filters(ui, query, shown, hidden):
    text = text_of(ui.get(f"/?{query}"))
    assert shown in text
    assert hidden not in text


def link(response, label):
    return html.unescape(re.search(f'href="([^"]*)"[^>]*>{label}<', response.data.decode())[1])


def test_more_failures_than_are_grouped_at_once_continue_on_an_older_page(ui, tmp_path):
    few = (
        "from afterpod.server.ui import pod_lists; pod_lists.MAX_COUNTED = 3;"
        "from afterpod.cli.main import main; main()"
    )
    with Ui(tmp_path, "--archive", ui.scene.root, command=[sys.executable, "-c", few]) as small:
        first = small.get("/?namespace=data")
        rest = small.get(link(first, "older failures"))
    assert "the newest 3 failed" in text_of(first)
    assert ("1 failed" in text_of(rest), "older failures" in text_of(rest)) == (True, False)
    assert len(set(re.findall(rb"<h3.*\n.*>(.+)</a></h3>", first.data + rest.data))) == 4
    assert b"</b></a>" not in first.data  # no cause has a count, since that would be too low


def test_an_older_run_of_a_name_has_its_own_pages(ui):
    older = ui.get(link(ui.get("/?namespace=data"), "ValueError: the old input"))
    assert "job/etl error ValueError: the old input" in text_of(older)
    log = ui.get(link(older, "Open the log at the error"))
    assert ui.get(link(log, "Download")).data.endswith(b"the old input\n")
    newest = ui.get("/why?target=job/etl")
    assert "the new input" in text_of(newest)
    assert "the old input" in text_of(ui.get(link(newest, "2026-01-01 00:00:00")))


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("/why?target=node/gpu-4", 200, "8 of 8 pods failed"),
        ("/why?target=job/refused", 200, "exceeded quota"),
        ("/logs?target=job/refused", 200, "The archive has no lines"),
        ("/logs?target=markup", 200, "Lines may be missing from markup"),
        ("/logs?target=job/etl&q=[1/2]", 200, "reading [1/2] Search later"),
        ("/logs?target=job/etl&q=^v.*new&regex=1", 200, "ValueError: the new input"),
        ("/logs?target=job/etl&q=VALUE&case=1", 200, "matches. Search later"),
        ("/?namespace=data&cause=error", 200, "the new input Blame: workload"),
        ("/report?namespace=data&since=all&by=error", 200, "3 of 3 runs failed"),
        ("/report?namespace=data", 200, "No run in the last 7d"),
        ("/report?by=team", 400, "label:KEY"),
        ("/pods/?namespace=data", 200, "greedy"),
        ("/nothing", 404, "there is no page /nothing"),
        ("/why", 400, "name a pod"),
        ("/why?target=job/", 400, "KIND/NAME"),
        ("/why?target=job/etll", 404, "Did you mean: job/etl (in data)"),
        ("/?since=yesterday", 400, "since: 'yesterday' is neither an age"),
        ("/?since=1h&until=2h", 400, "the period is empty"),
        ("/?selector=a+b", 400, "is not a selector"),
        ("/?namespace=../ml", 400, "is not a namespace"),
        ("/?cause=oom", 400, "oom-killed"),
        ("/?namespace=web&page=x", 400, "page: 'x' is not a whole number"),
        ("/logs?target=live&pod=other", 404, "has no pod other"),
        ("/logs?target=live&container=other", 400, "choose from main"),
        ("/logs?target=live&q=(&regex=1", 400, "'(' is not a regular expression"),
        ("/logs?target=live&q=a{99999999999}&regex=1", 400, "is not a regular expression"),
        ("/logs?target=live&q=^f.*t$&regex=1&follow=1", 200, "first Search later"),
        ("/logs?target=live&follow=1&resume=x", 400, "the cursor is not"),
        ("/logs?target=greedy&time=2025-12-31+08:00", 200, "is before the first line"),
        ("/logs?target=markup&q=10%25", 200, "10%\\r100%"),
        ("/search?q=(&regex=1", 400, "is not a regular expression"),
        ("/search?q=loading&namespace=data", 200, "No line matches in the last 24h"),
        ("/logs?target=live&at=nonsense", 400, "the cursor is not"),
        ("/logs?target=live&time=25:00", 400, "time: "),
    ],
)
def test_pages_and_their_errors(ui, path, code, words):
    response = ui.get(path)
    assert words in text_of(response)
    assert response.status == code


def test_the_log_of_a_run_whose_id_is_no_uid(ui):
    labels = {"kubernetes_pod_operator": "True", "dag_id": "load", "run_id": "manual__T08"}
    ui.scene.pod("load-x", namespace="airflow", labels=labels).start().prints("loaded").exit(0)
    ui.scene.commit()
    assert "loaded" in text_of(ui.get("/logs?target=airflow/load"))


def test_the_download_of_a_job_names_each_pod(ui):
    lines = ui.get("/logs/download?target=pytorchjob/llm").data.decode().splitlines()
    assert len(lines) == 64 * 30 + 84 + 63
    assert "[pod/llm-worker-37/main] wandb: uploading file 79" in lines
