"""When the container runtime started, by the real /proc. A shell stands in for the runtime."""

import os
import shutil
import subprocess

import pytest

from afterpod.sources.node import file_tailer


def test_a_child_that_still_has_the_runtimes_name_is_no_restart(tmp_path, monkeypatch):
    name = f"rt-{os.getpid()}"
    shutil.copy("/bin/sh", tmp_path / name)
    monkeypatch.setattr(file_tailer, "RUNTIME_NAMES", (name.encode(),))
    assert file_tailer.runtime_start_time() is None
    script = "echo ready; read _; sleep 0.5; (echo forked; read _; :); :"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([tmp_path / name, "-c", script], **pipes) as runtime:
        assert runtime.stdout.readline() == b"ready\n"
        started = file_tailer.runtime_start_time()
        runtime.stdin.write(b"\n")
        assert runtime.stdout.readline() == b"forked\n"
        assert file_tailer.runtime_start_time() == pytest.approx(started, abs=0.25)


@pytest.mark.skipif(os.geteuid(), reason="a PID namespace needs root")
def test_a_runtime_inside_a_container_is_not_the_nodes(tmp_path, monkeypatch):
    name = f"rt-{os.getpid()}"
    shutil.copy("/bin/sh", tmp_path / name)
    monkeypatch.setattr(file_tailer, "RUNTIME_NAMES", (name.encode(),))
    argv = ["unshare", "--pid", "--fork", tmp_path / name, "-c", "echo ready; read _"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runtime:
        if runtime.stdout.readline() != b"ready\n":
            pytest.skip("cannot make a PID namespace")
        assert file_tailer.runtime_start_time() is None
