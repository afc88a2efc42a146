"""Runs the real clearml-agent's Kubernetes glue on the test cluster, against a stand-in server.

The cluster's only image is BusyBox, so a task's pod borrows this machine's Python and bash.
"""

import base64
import json
import os
import secrets
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support import manifests
from support.clearml import Clearml, reply
from support.cluster import signal_inside

# A virtual environment that has clearml-agent.
VENV = os.environ.get("AFTERPOD_TEST_CLEARML_AGENT")
QUEUE = "gpu"
MEMORY = "400Mi"

_GLUE = """
import sys
from clearml_agent.glue.k8s import K8sIntegration
K8sIntegration(namespace=sys.argv[1], template_yaml=sys.argv[2]).k8s_daemon(sys.argv[3])
"""
_STATUSES = {
    "tasks.started": "in_progress",
    "tasks.completed": "completed",
    "tasks.failed": "failed",
    "tasks.stop": "stopped",
    "tasks.stopped": "stopped",
    "tasks.enqueue": "queued",
}


class AgentServer(Clearml):
    """Adds the queue and the tasks that an agent needs. Any other call just succeeds."""

    def __init__(self):
        super().__init__()
        self.tasks, self._waiting = {}, []

    def enqueue(self, code):
        """Queues a task that runs this Python code, and returns its id."""
        task = secrets.token_hex(16)
        script = {"repository": "", "entry_point": "train.py", "working_dir": ".", "diff": code}
        self.logs[task] = []
        self.tasks[task] = {
            "id": task,
            "name": "train",
            "status": "queued",
            "type": "training",
            "script": {**script, "binary": "python3", "requirements": {"pip": ""}},
            "container": {"image": manifests.IMAGE},
            "execution": {},
            "hyperparams": {},
            "runtime": {},
        }
        self._waiting.append(task)
        return task

    def new_token(self):
        """The agent reads the server's version from its token, which is a JWT."""
        parts = {"alg": "HS256"}, {"api_version": "2.31", "id": secrets.token_hex()}, "unsigned"
        encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts)
        return b".".join(part.rstrip(b"=") for part in encoded).decode()

    def other_call(self, endpoint, body):
        request = json.loads(body or "{}")
        task = self.tasks.get(request.get("task"))
        if endpoint in _STATUSES and task:
            task["status"] = _STATUSES[endpoint]
        name = str(request.get("name") or request.get("queue") or QUEUE).strip("^$")
        queue = {"id": name, "name": name, "entries": []}
        match endpoint:
            case "queues.get_all":
                return reply(200, data={"queues": [queue]})
            case "queues.get_by_id":
                return reply(200, data={"queue": queue})
            case "queues.get_next_task":
                data = {"entry": {"task": self._waiting.pop(0)}} if self._waiting else {}
                return reply(200, data=data)
            case "tasks.get_all":
                found = [each for key, each in self.tasks.items() if key in request.get("id", ())]
                # The glue deletes the pending pods of the tasks that it finds stopped.
                statuses = request.get("status")
                found = [each for each in found if not statuses or each["status"] in statuses]
                return reply(200, data={"tasks": found})
            case "tasks.get_by_id":
                return reply(200, data={"task": task})
            case "workers.get_all":
                return reply(200, data={"workers": []})
        return reply(200, data={"updated": 1})


def _pod_template(settings):
    python = Path(VENV, "bin", "python")
    base = python.resolve().parents[1]
    mounts = {"/usr": "/usr", "/lib": "/usr/lib", "/lib64": "/usr/lib64", "/bin/bash": "/bin/bash"}
    mounts |= {str(path): str(path) for path in (base, Path(VENV))}
    variables = {
        **settings,
        "HOME": "/root",
        "USER": "root",
        "PATH": f"{python.parent}:/usr/bin:/bin",
        "LOCAL_PYTHON": str(python),
        "CLEARML_AGENT_SKIP_CONTAINER_APT": "1",
        "CLEARML_AGENT_NO_UPDATE": "1",
        "CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL": "1",
        "PIP_NO_INDEX": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    container = {
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": {"limits": {"memory": MEMORY}},
        "volumeMounts": [
            {"name": f"host-{number}", "mountPath": path, "readOnly": True}
            for number, path in enumerate(mounts)
        ],
    }
    volumes = [
        {"name": f"host-{number}", "hostPath": {"path": path}}
        for number, path in enumerate(mounts.values())
    ]
    # The node's network is where the stand-in server listens.
    spec = {"hostNetwork": True, "containers": [container], "volumes": volumes}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": spec}


@contextmanager
def glue(cluster, namespace, server, folder):
    """Runs the glue, which starts a pod for each queued task and deletes it when it has ended."""
    host = server.environment["CLEARML_API_HOST"].rstrip("/")
    hosts = dict.fromkeys(("CLEARML_API_HOST", "CLEARML_WEB_HOST", "CLEARML_FILES_HOST"), host)
    settings = server.environment | hosts
    (template := folder / "template.json").write_text(json.dumps(_pod_template(settings)))
    # The check for updates would call ClearML's own servers.
    (config := folder / "clearml.conf").write_text("agent.disable_agent_update_check: true\n")
    settings |= {"HOME": folder, "CLEARML_CONFIG_FILE": config, "PYTHONPATH": ""}
    command = [*cluster.prefix, "env", *(f"{name}={value}" for name, value in settings.items())]
    command += [Path(VENV, "bin", "python"), "-u", "-c", _GLUE, namespace, template, QUEUE]
    with (folder / "glue.log").open("wb") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
    try:
        yield process
    finally:
        signal_inside(process, signal.SIGKILL)
        process.wait()
        print((folder / "glue.log").read_text()[-3000:])
