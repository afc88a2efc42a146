"""A mock API server with any number of running pods, made from a recorded one.

Like the real one, it disconnects a watcher that falls too far behind.
"""

import contextlib
import json
import multiprocessing
import queue
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from load import LABELS, Pod

RECORDING = Path(__file__).parents[1] / "tests/recordings/cluster/success"
# The largest buffer that Kubernetes' watch cache gives a watcher.
WATCHER_BUFFER = 1000
VERSION = 1000


def _recorded(name, is_wanted):
    objects = (json.loads(line)["object"] for line in (RECORDING / name).read_text().splitlines())
    return next(filter(is_wanted, objects))


class Objects:
    def __init__(self, namespaces):
        self.namespaces = namespaces
        pod = _recorded("pods.jsonl", lambda seen: "containerID" in str(seen["status"]))
        pod["metadata"] |= {
            "name": "<name>",
            "namespace": "<namespace>",
            "uid": "<uid>",
            "labels": LABELS,
        }
        pod["status"]["phase"] = "Running"
        pod["status"]["containerStatuses"][0] |= {
            "state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}},
            "containerID": "containerd://<id>",
        }
        event = _recorded("events.core.jsonl", lambda seen: seen["reason"] == "Pulled")
        event["metadata"] |= {
            "namespace": "<namespace>",
            "uid": "<event>",
            "resourceVersion": "<version>",
        }
        event["involvedObject"] |= {"name": "<name>", "namespace": "<namespace>", "uid": "<uid>"}
        self._pod, self._event = json.dumps(pod), json.dumps({"type": "ADDED", "object": event})

    def _about(self, template, number):
        pod = Pod(number, self.namespaces)
        named = template.replace("<name>", pod.name).replace("<namespace>", pod.namespace)
        return named.replace("<uid>", pod.uid).replace("<id>", pod.container_id)

    def pod(self, number):
        return self._about(self._pod, number)

    def event(self, number, pods):
        text = self._about(self._event, number % pods).replace("<event>", f"{number:036d}")
        return text.replace("<version>", str(VERSION + 1 + number)) + "\n"


def _serve(listener, pods, namespaces, burst, dropped):
    objects, watchers = Objects(namespaces), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query = {key: values[0] for key, values in parse_qs(url.query).items()}
            resource = url.path.rpartition("/")[2]
            if "watch" in query:
                self.send_response(200)
                self.end_headers()
                with contextlib.suppress(OSError, queue.Empty):
                    self.watch(resource, int(query["timeoutSeconds"]))
            elif "/pods/" in url.path:
                self.reply(objects.pod(int(resource.rpartition("-")[2])))
            else:
                first, total = int(query.get("continue", 0)), pods * (resource == "pods")
                last = min(first + int(query.get("limit", total)), total)
                more = {"continue": str(last)} if last < total else {}
                metadata = json.dumps({"resourceVersion": str(VERSION), **more})
                items = ",".join(map(objects.pod, range(first, last)))
                self.reply(f'{{"metadata":{metadata},"items":[{items}]}}')

        def reply(self, body):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def watch(self, resource, seconds):
            lines = queue.Queue(WATCHER_BUFFER)
            if resource == "events":
                watchers[:] = [lines]
            while True:
                self.wfile.write(lines.get(timeout=seconds).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(None, Handler, bind_and_activate=False)
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()
    count, a_second = burst.get()
    started = time.monotonic()
    for number in range(count):
        if number % 50 == 0:
            time.sleep(max(started + number / a_second - time.monotonic(), 0))
        try:
            watchers[0].put(objects.event(number, pods), timeout=0.1)
        except queue.Full:
            dropped.set()
            break
    threading.Event().wait()


class ApiServer:
    def __init__(self, folder, pods, namespaces=5):
        context = multiprocessing.get_context("fork")
        self._burst, self.dropped_a_watcher = context.SimpleQueue(), context.Event()
        with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            arguments = listener, pods, namespaces, self._burst, self.dropped_a_watcher
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
        self.kubeconfig = folder / "kubeconfig"
        config = {
            "current-context": "bench",
            "contexts": [{"name": "bench", "context": {"cluster": "bench"}}],
            "clusters": [{"name": "bench", "cluster": {"server": self.url}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def send_events(self, count, a_second):
        self._burst.put((count, a_second))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
