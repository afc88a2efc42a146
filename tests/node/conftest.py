import sys

import pytest

from support.node import Node


@pytest.fixture
def node(tmp_path):
    if sys.platform != "linux":
        pytest.skip("--node-logs needs Linux")
    return Node(tmp_path)
