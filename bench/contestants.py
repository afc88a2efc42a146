"""How each program is started for a job. Each writes under `folder / "out"`."""

import os
import subprocess
import sys
import time
from pathlib import Path

REPO = Path(__file__).parents[1]
SOURCE = REPO / "plugin"

FLUENT_BIT_SERVICE = "[SERVICE]\n Flush 0.2\n Grace 1\n"
FLUENT_BIT_FORWARD = """[INPUT]
 Name forward
 Listen 127.0.0.1
 Port {port}
 Buffer_Chunk_Size 2M
 Buffer_Max_Size 16M
"""
FLUENT_BIT_TAIL = """[INPUT]
 Name tail
 Path {var_log}/containers/*.log
 Tag kube.*
 multiline.parser cri
 Read_from_Head On
 Refresh_Interval 1
 Buffer_Chunk_Size 256K
 Buffer_Max_Size 256K
"""
FLUENT_BIT_KUBERNETES = """[FILTER]
 Name kubernetes
 Match kube.*
 Kube_URL {api}
 Kube_Token_File {token}
 Kube_Tag_Prefix kube{dotted}.containers.
 Annotations Off
 Buffer_Size 0
"""
FLUENT_BIT_BY_NAMESPACE = """[FILTER]
 Name rewrite_tag
 Match kube.*
 Rule $kubernetes['namespace_name'] . $kubernetes['namespace_name'] false
 Emitter_Mem_Buf_Limit 4G
"""
FLUENT_BIT_FILES = "[OUTPUT]\n Name file\n Match {match}\n Path {out}\n Format plain\n"


class Process:
    """A single-process program under test. Starting it waits until it prints `ready`."""

    def __init__(self, command, folder, ready, source=SOURCE):
        self.log = folder / f"{time.monotonic_ns()}.stderr"
        env = {**os.environ, "PYTHONPATH": str(source)}
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=env
            )
        while ready not in self.log.read_text():
            self.check()
            time.sleep(0.02)
        self.cpu_to_start = self.cpu()

    def check(self):
        if self._process.poll() is not None:
            raise SystemExit(f"{self._process.args[0]} exited:\n{self.log.read_text()[-2000:]}")

    def cpu(self):
        """User and system seconds of all its threads. /proc has them only to 10 ms."""
        return time.clock_gettime(~self._process.pid << 3 | 2)  # as clock_getcpuclockid(3) does

    def peak_mib(self):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


def afterpod(folder, api, *flags, source=SOURCE):
    command = [sys.executable, "-m", "afterpod", "run", "--archive", folder / "out"]
    command += ["--kubeconfig", api.kubeconfig, *flags]
    return Process(command, folder, "afterpod: ready", source)


def fluent_bit(folder, config, **values):
    (folder / "fluent-bit.conf").write_text(config.format(out=folder / "out", **values))
    return Process(["fluent-bit", "-c", folder / "fluent-bit.conf"], folder, "[engine]")
