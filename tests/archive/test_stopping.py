"""What a writer does with the records that are still uncommitted when its work ends."""

import asyncio
import errno
import os

import pytest

from afterpod.archive.lifecycle import with_archive
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.runtime.errors import AfterpodError
from support.product import records
from support.writing import lines


def test_they_are_committed(tmp_path):
    async def work(committer):
        committer.submit(lines("ml", ["last words"]))

    asyncio.run(with_archive(WriterSettings(tmp_path), RetentionSettings(min_free=0), work))
    assert [record["message"] for record in records(tmp_path)] == ["last words"]


@pytest.mark.parametrize(
    ("limits", "error", "raised"),
    [
        (None, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), AfterpodError),
        (RetentionSettings(min_free=0), RuntimeError("a bug"), RuntimeError),
    ],
    ids=["import", "run"],
)
def test_a_failure_of_their_commit_is_raised(tmp_path, caplog, limits, error, raised):
    def fail(_):
        raise error

    async def work(committer):
        committer.writer.commit = fail
        committer.submit(lines("ml", ["last words"]))

    with pytest.raises(raised, match=error.args[-1]):
        asyncio.run(with_archive(WriterSettings(tmp_path), limits, work))
    assert "records uncommitted" in caplog.text
