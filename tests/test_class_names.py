"""A class's name has one meaning in the whole source."""

import re
from collections import defaultdict

from support import REPO

SOURCE = REPO / "plugin/afterpod"


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.MULTILINE):
            files[name].append(str(path.relative_to(SOURCE)))
    assert len(files) > 100
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
