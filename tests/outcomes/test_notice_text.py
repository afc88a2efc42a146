"""What each service receives for a log line that is full of its markup."""

import re

import pytest
from apprise.plugins.slack import NotifySlack
from markdown_it import MarkdownIt

from afterpod.outputs.notify.destinations import NotifySettings, destinations_of
from afterpod.outputs.notify.notices import notice_of
from afterpod.records import Outcome
from support.credentials import make_certificate
from support.notified import mail_server, webhook
from support.scenes import START

LINE = (
    "KeyError: @channel <!here> <@U1> <at>Ann</at> <https://a.example|go> [go](https://a.example) "
    "*b* <b>x</b> ``` {{DATE(x)}} \x1b[31m:fire:\r\nBcc: other@example.com\u2028```\n# big"
)
MENTION = re.compile(r"@\w|<!|<@|<at>|<https")


def send(url, line=LINE):
    record = Outcome(
        time=START,
        namespace="ml",
        workload="sweep/@all\nBcc: <b>",
        message=f"exited with 1: {line}",
        cause="error",
        diagnosis={"line": line, "signature": "s"},
        pod_counts={"error": 1},
        started=START,
        ended=START,
    )
    [destination] = destinations_of(NotifySettings((url,)))
    assert destination.send(notice_of(record, "afterpod", with_logs=True), set()) is None


def markup_in(text):
    blocks = MarkdownIt().parse(text)
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    return kinds - {"paragraph_open", "paragraph_close", "inline", "text", "softbreak"}


def test_a_webhook_gets_one_line_without_mentions_and_an_ordinary_line_unchanged():
    ordinary = "TypeError: '<' not supported in <module>, for <class 'a_b'> * 2 & std::vector<a::b>"
    with webhook() as hook:
        send(hook.url)
        send(hook.url, ordinary)
        send(hook.url, "x" * 100_000)
    marked, plain, long = (message["message"] for message in hook.messages)
    assert not MENTION.search(marked + hook.messages[0]["title"])
    assert "\x1b" not in marked
    assert marked.replace("\u200b", "").splitlines()[2].startswith(LINE[:80])
    assert len(marked.splitlines()) == len(plain.splitlines())
    assert ordinary in plain.splitlines()
    assert len(long) < 1000


def test_mattermost_gets_a_code_block():
    with webhook() as hook:
        send(f"mmost://{hook.address}/token")
    text = hook.messages[0]["text"]
    assert not MENTION.search(text)
    assert markup_in(text) - {"heading_open", "heading_close"} == {"fence", "code_inline"}
    [block] = [token for token in MarkdownIt().parse(text) if token.type == "fence"]
    assert block.content.count("# big") == text.count("# big") == 2


@pytest.mark.parametrize("option", ["", "?blocks=yes", "?format=text"])
def test_slack_gets_an_escaped_code_block(monkeypatch, option):
    with webhook() as hook:
        # A Slack URL has no host, so the plugin's own is replaced.
        monkeypatch.setattr(NotifySlack, "webhook_url", f"http://{hook.address}")
        monkeypatch.setattr(NotifySlack, "api_url", f"http://{hook.address}/{{}}")
        send(f"slack://T1/B1/abc{option}")
    [attachment] = hook.messages[0]["attachments"]
    text = attachment.get("text") or attachment["blocks"][1]["text"]["text"]
    _, quoted, _ = text.split("```")
    assert not MENTION.search(text)
    assert "<" not in text
    assert "*b* &lt;b&gt;x&lt;/b&gt;" in quoted


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_teams_gets_escaped_text_and_no_mention(tmp_path):
    make_certificate(tmp_path, "teams")
    with webhook(tmp_path / "teams.crt") as hook:
        send(f"workflows://{hook.address}/flow/signature?verify=no")
    card = hook.messages[0]["attachments"][0]["content"]
    text = card["body"][-1]["text"]
    assert "entities" not in card["msteams"]
    assert not MENTION.search(text)
    assert "{{" not in text
    assert markup_in(text) == set()
    assert "*b* &lt;b&gt;x&lt;/b&gt;" in MarkdownIt().render(text)


def test_mail_gets_no_header_and_no_html():
    with mail_server() as inbox:
        send(inbox.url)
        send(inbox.url + "&format=html")
    plain, html = inbox.messages
    assert plain["Subject"] == "sweep/?all?Bcc???b? failed in ml: error"
    assert (plain["Bcc"], plain["To"]) == (None, "team@example.com")
    assert plain.get_content_type() == "text/plain"
    assert LINE[:80] in plain.get_content()
    assert "&lt;b&gt;x" in html.get_body().get_content()
    assert "<b>" not in html.get_body().get_content()
