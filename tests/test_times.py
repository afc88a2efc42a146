import pytest

from afterpod.runtime import times

GOOD = b"2026-01-31T08:00:00.000000001Z"


@pytest.mark.parametrize(
    "bad",
    [
        b"2026-02-30T08:00:00.000000001Z",
        b"2026-01-31T24:00:00.000000001Z",
        b"1969-12-31T23:59:59.000000001Z",
        b"2026-01-31T08:00:00.00000001Z",
        b"2026-01-31 08:00:00.000000001Z",
        GOOD + b"\n" + GOOD,
        b"",
    ],
)
def test_one_time_that_is_not_normalized_is_found_among_others(bad):
    assert times.are_normalized(b"\n".join([GOOD] * 3), 3)
    assert not times.are_normalized(b"\n".join([GOOD, bad, GOOD]), 3)
