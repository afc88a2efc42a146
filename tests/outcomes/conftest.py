import pytest

from afterpod.runtime import metrics, times
from afterpod.sources import outcome_recorder
from support.scenes import Scene


@pytest.fixture
def scene(tmp_path, monkeypatch):
    """It starts now, since what ended before a destination was turned on is not sent."""
    monkeypatch.setattr(outcome_recorder, "GATHER_SECONDS", 0.01)
    monkeypatch.setattr(outcome_recorder, "BUSY_SHARE", 1)
    monkeypatch.setattr(outcome_recorder, "SECONDS_PER_POD", 0)
    monkeypatch.setattr(metrics, "problems", {})
    with Scene(tmp_path / "archive", start=times.shifted(times.now(), 300)) as staged:
        yield staged
