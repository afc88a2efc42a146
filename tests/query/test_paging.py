"""Pages of a log: together they are the log, from any position and in both directions."""

from functools import partial

import pytest

from afterpod.query.logs import paging
from afterpod.query.model import LogOptions, PageRequest, Scope, Target
from afterpod.query.service import QueryService
from afterpod.runtime.errors import UsageError
from support.scenes import Scene, compress
from support.writing import bytes_read

JOB = Target("train", "job")
PADDING = "x" * 2000  # so that a few hundred lines fill several blocks


def pager(*roots, **options):
    service = QueryService(roots, warn=pytest.fail)
    return lambda **page: service.log_page(JOB, Scope(), LogOptions(**options), PageRequest(**page))


def whole(*roots, **options):
    result = QueryService(roots, warn=pytest.fail).logs(JOB, Scope(), LogOptions(**options))
    return [line for batch in result.batches for line in batch.lines]


def forwards(read, size):
    pages = [read(after=size)]
    while pages[-1].has_later:
        pages.append(read(cursor=pages[-1].end, after=size))
    return [line for page in pages for line in page.lines]


def backwards(read, size):
    pages = [read(at_end=True, before=size)]
    while pages[-1].has_earlier:
        pages.append(read(cursor=pages[-1].start, before=size, after=0))
    return [line for page in reversed(pages) for line in page.lines]


@pytest.fixture
def pods(scene):
    """Lines that arrive out of order, hundreds with one time, and one that is in pieces."""
    job = scene.job()
    first, second = job.pod("a").start(), job.pod("b").start()
    for pod, at, step in ((first, 50, 0), (second, 2, 1), (first, 2.5, 0.1)):
        pod.prints(*(f"{pod.name} {at} {n} {PADDING}" for n in range(200)), at=at, step=step)
        scene.commit()
    first.prints("one ", "long ", at=100.2, partial=True).prints("line", at=100.3)
    scene.commit()
    return first, second


@pytest.mark.parametrize("size", [97, 5000])
@pytest.mark.parametrize("grep", [None, "7 x|long line"])
def test_pages_make_up_the_log_in_both_directions(scene, pods, size, grep):
    expected, read = whole(scene.root, grep=grep), pager(scene.root, grep=grep)
    assert "one long line" in [line.message for line in expected]
    assert forwards(read, size) == backwards(read, size) == expected


def test_a_search_finds_a_line_whose_pieces_have_other_lines_between_them(scene, pods):
    first, second = pods
    for at in (300, 320):
        first.prints("out of ", "mem", at=at, step=2, partial=True).prints("ory", at=at + 4)
        second.prints(*["between"] * 5, at=at + 0.5, step=1)
    scene.commit()
    read, expected = pager(scene.root, grep="of memory"), whole(scene.root, grep="of memory")
    assert [line.message for line in expected] == ["out of memory"] * 2
    assert forwards(read, 1) == backwards(read, 1) == expected


def test_lines_that_two_archives_hold_appear_once(scene, pods, tmp_path):
    with Scene(tmp_path / "node") as other:
        pods[0].scene = other
        pods[0].prints(*(f"a 50 {n} {PADDING}" for n in range(210)), at=50, step=0)
    roots = scene.root, other.root
    assert len(whole(*roots)) == 611
    assert forwards(pager(*roots), 97) == backwards(pager(*roots), 97) == whole(*roots)


def test_it_opens_at_a_time_and_a_cursor_outlasts_compression(tmp_path):
    with Scene(tmp_path / "archive") as scene:
        scene.job().pod("a").start().prints(*map(str, range(9)), at=2, step=1)
    read = pager(scene.root)
    page = read(time=scene.time(6), before=2, after=2)
    assert ([line.message for line in page.lines], page.anchor) == (["2", "3", "4", "5"], 2)
    compress(scene.root)
    assert read(cursor=page.cursors[1], after=1).lines == page.lines[1:2]


def test_polling_at_the_end_gets_new_lines_even_of_the_same_time(scene, pods):
    read = pager(scene.root)
    end = read(at_end=True)
    assert (end.lines, end.has_earlier, end.has_later) == ([], True, False)
    pods[1].prints("new", at=201)
    scene.commit()
    assert [line.message for line in read(cursor=end.end).lines] == ["new"]


def test_a_page_reads_only_the_blocks_around_it(scene):
    pod = scene.job().pod("a").start()
    for minute in range(30):
        pod.prints(*[PADDING] * 130, at=60 * minute + 2)
        scene.commit()
    page = partial(pager(scene.root), time=scene.time(900), before=50, after=50)
    assert len(page().lines) == 100
    [logs] = scene.root.glob("ml/*.logs.jsonl")
    assert bytes_read(page) < logs.stat().st_size * 4 / 30


def test_a_long_search_returns_in_steps(scene, pods, monkeypatch):
    monkeypatch.setattr(paging, "MAX_SEARCHED_LINES", 150)
    read = pager(scene.root, grep="long line")
    assert (read().lines, read().has_later) == ([], True)
    assert [line.message for line in forwards(read, 10)] == ["one long line"]


@pytest.mark.parametrize(
    ("page", "said"),
    [({"cursor": "é"}, "cursor"), ({"time": "soon"}, "soon"), ({"after": 5001}, "5,000")],
)
def test_a_bad_page_is_refused(scene, pods, page, said):
    with pytest.raises(UsageError, match=said):
        pager(scene.root)(**page)
