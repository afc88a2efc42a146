"""A stand-in for ClearML's API server, written from the source of clearml-server 2.3.0.

It has `auth.login` and `events.add_batch` as apiserver/services and bll/event/event_bll.py define
them. Like the real one it takes any HTTP method, and answers 400 if it added nothing.
"""

import base64
import json
import secrets
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ACCESS_KEY, SECRET_KEY = "ACCESS", "s3cret:key"


def reply(code, subcode=0, message="OK", data=None):
    meta = {"result_code": code, "result_subcode": subcode, "result_msg": message}
    return code, json.dumps({"meta": meta, "data": data or {}})


class Clearml:
    """A context manager. It uses the network of the thread that makes it."""

    def __init__(self, *tasks):
        self.logs = {task: [] for task in tasks}
        self.tokens = set()  # clear it to make them expire
        self.logins = 0
        self.faults = []  # the replies to the next calls of add_batch
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        self.environment = {
            "CLEARML_API_HOST": f"http://127.0.0.1:{self._server.server_port}/",
            "CLEARML_API_ACCESS_KEY": ACCESS_KEY,
            "CLEARML_API_SECRET_KEY": SECRET_KEY,
        }

    def _answer(self, endpoint, headers, body):
        scheme, _, credential = headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            if base64.b64decode(credential).decode("latin-1") != f"{ACCESS_KEY}:{SECRET_KEY}":
                return reply(401, 22, "Unauthorized (invalid credentials)")
        elif scheme != "Bearer" or credential not in self.tokens:
            return reply(401, 30, "Invalid token (invalid jwt token): reason=Signature has expired")
        if endpoint == "auth.login":
            self.logins += 1
            self.tokens.add(token := self.new_token())
            return reply(200, data={"token": token})
        if endpoint != "events.add_batch":
            return self.other_call(endpoint, body)
        if headers["Content-Type"] != "application/json-lines" or not body:
            return reply(400, 17, "Batch request contains no items")
        return self.faults.pop(0) if self.faults else self._add(map(json.loads, body.splitlines()))

    def new_token(self):
        return secrets.token_hex()

    def other_call(self, endpoint, body):
        return reply(400, 0, f"Unable to find endpoint for name {endpoint}")

    def _add(self, events):
        added, errors = 0, Counter()
        for event in events:
            if event.get("type") != "log":
                errors[f"Invalid event type {event.get('type')}"] += 1
            elif event.get("task") not in self.logs:
                errors[f"Invalid task id {event.get('task')}"] += 1
            else:
                self.logs[event["task"]].append(event)
                added += 1
        if not added:
            counts = ", ".join(f"{error}={count}" for error, count in errors.items())
            return reply(400, 131, f"Events not added: {counts}")
        return reply(200, data={"added": added, "errors": errors.total(), "errors_info": errors})

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        endpoint = self.path.partition("?")[0].rpartition("/")[2]  # after any /v2.31
        code, text = self.server.answer(endpoint, self.headers, body)
        self.send_response(code)
        self.send_header("Content-Length", len(text.encode()))
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
