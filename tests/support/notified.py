"""Runs the outcome recorder and `--notify` in this process, with loopback destinations."""

import asyncio
import contextlib
import email
import email.policy
import json
import threading
import time
from functools import partial
from types import SimpleNamespace

from aiosmtpd.smtp import SMTP

from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import Committer
from afterpod.outputs.driver import run_output
from afterpod.outputs.notify.destinations import (
    NotifySettings,
    destinations_of,
    warn_of_unknown_choices,
)
from afterpod.outputs.notify.notify_output import NotifyOutput, forget_removed_destinations
from afterpod.runtime.tasks import until_first_ends
from afterpod.sources.outcome_recorder import OutcomeRecorder, OutcomeSettings
from support.api_server import http_server
from support.product import records

TOKEN = "s3cretT0ken"


@contextlib.contextmanager
def webhook(certificate=None, host="127.0.0.1"):
    """Set `status` to make it fail. `messages` has the JSON bodies that it accepted.

    `refuses` can give another status for a request's body.
    """
    hook = SimpleNamespace(status=200, messages=[], refuses=lambda body: None)

    def answer(request):
        status = hook.refuses(request.body) or hook.status
        if status == 200:
            hook.messages.append(json.loads(request.body))
        return status, b"ok"  # as Slack answers

    with http_server(answer, certificate, host) as server:
        hook.address, hook.requests = f"{host}:{server.server_port}", server.requests
        hook.url = f"json://{hook.address}/{TOKEN}"
        yield hook


@contextlib.contextmanager
def mail_server():
    inbox = SimpleNamespace(messages=[])

    class Handler:
        async def handle_RCPT(self, server, session, envelope, address, options):
            envelope.rcpt_tos.append(address)
            return "550 No such user" if address.startswith("gone") else "250 OK"

        async def handle_DATA(self, server, session, envelope):
            message = email.message_from_bytes(envelope.content, policy=email.policy.default)
            inbox.messages.append(message)
            return "250 OK"

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(
        loop.create_server(lambda: SMTP(Handler(), hostname="mail", loop=loop), "127.0.0.1", 0)
    )
    port = server.sockets[0].getsockname()[1]
    inbox.url = f"mailto://127.0.0.1:{port}?from=afterpod@example.com&to=team@example.com"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield inbox
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()


class Live:
    """A scene's writer at work. What the scene has staged reaches it at `push`."""

    def __init__(self, scene, committer):
        self.scene, self.committer = scene, committer

    async def push(self):
        scene = self.scene
        scene.settle()
        batch, scene.batch = scene.batch, Batch()
        await self.committer.commit(batch)

    def records(self, kind, **wanted):
        return records(self.scene.root, kind=kind, **wanted)

    async def until(self, probe):
        await self.push()
        deadline = time.monotonic() + 60
        while not (result := probe()):
            assert time.monotonic() < deadline, "gave up waiting"
            await asyncio.sleep(0.02)
        return result

    async def caught_up(self):
        """Returns once a new pod has its outcome, so that all before it has been looked at."""
        await self.push()
        pod = self.scene.pod(f"marker-{time.monotonic_ns()}").start().exit(0)
        await self.until(lambda: self.records("outcome", uid=pod.uid))


def run_live(scene, script, *urls, notify=None, clock_lead=0, **waits):
    """Runs the async `script` between one start and stop of the writer."""

    async def main():
        committer = Committer(scene.writer)
        settings = NotifySettings(urls, **notify or {})
        outputs = [NotifyOutput(each, settings) for each in destinations_of(settings)]
        forget_removed_destinations(committer, [output.name for output in outputs])
        recorder = OutcomeRecorder(committer, OutcomeSettings(**waits))
        recorder.on_outcome = partial(warn_of_unknown_choices, destinations_of(settings))
        jobs = [run_output(output, committer, lambda: clock_lead) for output in outputs]

        async def play():
            await script(Live(scene, committer))
            await committer.drained()

        await until_first_ends([committer.run(), recorder.run(), *jobs, play()])

    asyncio.run(main())


def failed_job(scene, name="train", error="ValueError: bad shape", tries=1, **options):
    job = scene.job(name, **options)
    for attempt in range(tries):
        pod = job.pod(f"{name}-{attempt}", at=attempt * 20).start(attempt * 20 + 1)
        pod.prints("starting", error, at=attempt * 20 + 9).exit(1, attempt * 20 + 10).seal(2)
    job.report("Failed", tries * 20, "BackoffLimitExceeded")
    return job
