"""The shared page over HTTP. tests/deploy/test_default_install.py has it in a browser."""

import html
import json
import re
import time

import pytest

from afterpod.server import sessions
from afterpod.server.reviews import User


@pytest.fixture
def sign_in(get):
    def as_user(user, namespace="ml"):
        answer = get(f"namespaces/{namespace}/queries/sign-in/log", user).body
        code = {"X-Afterpod-Code": json.loads(answer.splitlines()[0])["value"]}
        cookie = get("/sign-in", headers=code, method="POST", stream=True).headers["Set-Cookie"]
        assert get("/sign-in", headers=code, method="POST", stream=True).status == 401
        assert all(each in cookie for each in ("HttpOnly", "Secure", "Max-Age=3600"))
        return {"Cookie": cookie.partition(";")[0]}

    return as_user


def test_a_session_shows_only_its_users_namespaces(get, sign_in):
    ann = sign_in("ann")
    for path in ("/", "/pods?since=all", "/why?target=job/etl", "/logs?target=job/etl"):
        page = get(path, headers=ann)
        assert page.code == 200
        assert "etl" in page.body
        assert "rival" not in page.body
        assert get(path).code == 401
    assert "etl-secret" in get("/pods?since=all", headers=sign_in("admin")).body
    assert get("/why?target=etl-secret", headers=ann).code == 404
    assert get("/why?target=etl-secret&namespace=rival", headers=ann).code == 403
    assert get("/?namespace=../rival", headers=ann).code == 400
    assert "KeyError: 'prix €'" in get("/logs/download?target=job/etl", headers=ann).body


def test_a_session_is_for_the_page_alone_and_not_for_other_sites(get, sign_in):
    ann = sign_in("ann")
    assert get("namespaces/ml/queries/sign-in/log", headers=ann).code == 401
    assert get("namespaces/ml/queries/sign-in/log", "stranger").code == 403
    sibling = {**ann, "Sec-Fetch-Site": "same-site"}
    assert get("/", headers={**sibling, "Sec-Fetch-Dest": "script"}).code == 401
    get("/sign-out", headers={**sibling, "Sec-Fetch-Dest": "document"}, method="POST", stream=True)
    opened = get("/", headers={**sibling, "Sec-Fetch-Dest": "document"}, stream=True)
    assert opened.status == 200
    assert "frame-ancestors 'none'" in opened.headers["Content-Security-Policy"]


def test_a_search_that_never_ends_is_stopped_like_any_query(get, sign_in):
    page = get("/logs?target=job/etl&regex=1&q=(a%2B)%2B$", headers=sign_in("ann"))
    assert page.code == 429
    assert "limit of 2 s of CPU" in page.body


def test_a_warning_is_on_the_page(server, get, sign_in):
    damaged = server.archive / "ml" / "2026-01-01.other.0001.logs.jsonl.gz"
    damaged.write_bytes(b"not gzip")
    try:
        paths = ["/logs?target=job/etl", "/logs/download?target=job/etl", "/search?since=all&q=x"]
        pages = [get(path, headers=sign_in("ann")).body for path in paths]
    finally:
        damaged.unlink()
    assert all(damaged.name in page and str(server.archive) not in page for page in pages)


def test_a_followed_log_goes_on_in_another_worker(get, sign_in):
    ann = sign_in("ann")
    page = get("/logs?target=live&follow=1", headers=ann).body
    assert ">first<" in page
    later = get(html.unescape(re.search('data-follow="(.*?)"', page)[1]), headers=ann)
    assert (later.code, ">first<" in later.body) == (200, False)


def test_a_search_of_all_logs_covers_only_its_users_namespaces(get, sign_in):
    path = "/search?since=all&q=r"
    assert "rival" in get(path, headers=sign_in("admin")).body
    own = get(path, headers=sign_in("ann")).body
    assert ("matching lines" in own, "rival" in own) == (True, False)


def test_the_sign_in_page_puts_only_a_namespace_into_its_command(get):
    assert "ui -n ml<" in get("/?namespace=ml").body
    assert "curl" not in get("/?namespace=ml;curl+x|sh").body


def test_tickets_expire_and_one_user_cannot_push_out_anothers(monkeypatch):
    tickets, ann, bob = sessions.Tickets(60), User(username="ann"), User(username="bob")
    anns = tickets.issue(ann)
    first, *later = (tickets.issue(bob) for _ in range(sessions.MAX_FOR_EACH_USER + 1))
    assert list(map(tickets.user_of, [anns, first, later[0], ""])) == [ann, None, bob, None]
    now = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now + 60)
        assert tickets.user_of(anns) is None
