"""`kubectl afterpod` as a process, with an imitation of kubectl that fails on demand.

Run as a script, this file is that imitation. Its `exec` starts a local process, so what runs in a
pod is real. tests/deploy/test_install.py uses the real kubectl.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

PLUGIN = [sys.executable, "-c", "from afterpod.cli.kubectl import main; main()"]
NOT_SERVED = "Error from server (NotFound): the server could not find the requested resource"


class ImitatedCluster:
    """`served` is what the API's discovery says of its release, and `refusal` that of each exec."""

    def __init__(self, folder, served=None, error=NOT_SERVED, may_exec=True):
        self.folder = folder
        self._state = {"pods": [], "refusal": None}
        self.set(served=served, error=error, may_exec=may_exec)
        (folder / "calls").touch()
        script = f'#!/bin/sh\nexec {sys.executable} -IS {__file__} {folder} "$@"\n'
        (folder / "kubectl").write_text(script)
        (folder / "kubectl").chmod(0o755)

    def set(self, **state):
        self._state |= state
        (self.folder / "state").write_text(json.dumps(self._state))

    def add_pod(self, component, archive, node="node-1"):
        """Add a pod of a release that keeps its logs on the nodes."""
        labels = {"app.kubernetes.io/instance": "main", "app.kubernetes.io/component": component}
        metadata = {"name": f"{component}-{node}", "namespace": "afterpod", "labels": labels}
        container = {"name": "afterpod", "args": ["run", f"--archive={archive}"]}
        pod = {
            "metadata": metadata | {"annotations": {"afterpod/logs-kept-on": "nodes"}},
            "spec": {"nodeName": node, "containers": [container]},
            "status": {"containerStatuses": [{"name": "afterpod", "state": {"running": {}}}]},
        }
        self.set(pods=[*self._state["pods"], pod])

    def calls(self):
        """The arguments of each kubectl so far, by its process id."""
        return dict(map(json.loads, (self.folder / "calls").read_text().splitlines()))

    def cut_off(self, pod):
        """End the latest exec in this pod, which must still be running."""
        *_, pid = (pid for pid, words in self.calls().items() if pod in words)
        os.kill(pid, signal.SIGKILL)

    def start(self, *words, **variables):
        from support.product import environment  # late, since the script cannot import it

        variables = environment(PATH=f"{self.folder}:{os.environ['PATH']}", **variables)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*PLUGIN, *map(str, words)], env=variables, text=True, **pipes)

    def run(self, *words, code=0, **variables):
        """Run the plugin to its end. With `code=None`, any exit code will do."""
        with self.start(*words, **variables) as plugin:
            printed, said = plugin.communicate(timeout=120)
        assert code in (None, plugin.returncode), said
        assert "Traceback" not in said, said
        return subprocess.CompletedProcess(words, plugin.returncode, printed, said)


def _exec(pod, command):
    """Like kubectl, pass on nothing of the caller's environment."""
    archive = pod["spec"]["containers"][0]["args"][1].removeprefix("--archive=")
    variables = {"AFTERPOD_ARCHIVE": archive, "PYTHONPATH": os.environ["PYTHONPATH"]}
    command = [sys.executable if word == "python" else word for word in command]
    os.execvpe(command[0], command, variables)


def _imitate(folder, *words):
    with Path(folder, "calls").open("a") as calls:
        calls.write(json.dumps([os.getpid(), words]) + "\n")
    state, text = json.loads(Path(folder, "state").read_text()), " ".join(words)
    if "can-i" in words:
        sys.exit(not state["may_exec"])
    elif "exec" in words:
        if state["refusal"]:
            sys.exit(state["refusal"])
        [pod] = (pod for pod in state["pods"] if pod["metadata"]["name"] in words)
        _exec(pod, words[words.index("--") + 1 :])
    elif "pods" in words:
        pods = [
            pod
            for pod in state["pods"]
            if f"component={pod['metadata']['labels']['app.kubernetes.io/component']}" in text
            and ("nodeName" not in text or f"nodeName={pod['spec']['nodeName']}" in text)
        ]
        print(json.dumps({"items": pods}))
    elif state["served"] and "/queries/" not in text:
        print(json.dumps({"afterpod": state["served"]}))
    else:
        sys.exit(state["error"])


if __name__ == "__main__":
    _imitate(*sys.argv[1:])
