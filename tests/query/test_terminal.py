"""What a pod's control characters can do to the terminal that shows its log."""

import contextlib
import os
import pty
import subprocess

from support.product import AFTERPOD, environment


def test_on_a_terminal_only_colours_and_progress_bars_get_through(scene):
    kept = "\x1b[1;31mred\x1b[0m\t10%\r\x1b[K20%"
    clipboard, others = "\x1b]52;c;aGk=\x07", "\x9d52;c;aGk=\x9c \x1b[2J \x1b[6n \x1bPq\x1b\\"
    pod = scene.pod().start().prints(kept, clipboard, others)
    pod.prints("\x1b", at=3, partial=True).prints("]0;title\x07", at=4).exit(0)
    scene.commit()
    ours, theirs = pty.openpty()
    argv = [*AFTERPOD, "logs", "train", "--archive", scene.root]
    subprocess.run(argv, stdout=theirs, env=environment(), check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
    first, *rest = shown.decode().split("\r\n")
    assert first == kept
    assert rest[0] == r"\x1b]52;c;aGk=\x07"
    assert "".join(rest).isprintable()
    assert clipboard.encode() in scene.ask("logs", "train").stdout_bytes  # a pipe gets every byte
