import pytest

from support.product import afterpod
from support.replay import SCENARIOS
from support.scenes import Scene


@pytest.fixture
def scene(tmp_path):
    with Scene(tmp_path / "archive") as staged:
        yield staged


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """An archive of all the recordings. Tests do not change it."""
    root = tmp_path_factory.mktemp("recorded") / "archive"
    afterpod("import", "--archive", root, *sorted(SCENARIOS.glob("[a-z]*/")))
    return root
