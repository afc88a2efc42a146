"""The chunks that were committed recently, so that one sent again is not written twice."""

from hashlib import blake2b

REMEMBERED_CHUNKS = 1_000_000
KEY_BYTES = 12

# A set would take 100 bytes a key. Sharded byte strings take 12, and a search is one `find`.
_SHARDS = 4096
# A shard's share of the keys is 244, give or take 16, so none of them is forgotten early.
_SHARD_BYTES = 360 * KEY_BYTES


def chunk_key(tag: str, chunk_id: bytes) -> bytes:
    """Hash the id and the tag: Fluent Bit hashes only the entries, so pods can share one."""
    return blake2b(b"%d:%b%b" % (len(tag), tag.encode(), chunk_id), digest_size=KEY_BYTES).digest()


class SeenChunks:
    def __init__(self) -> None:
        self._shards = [bytearray() for _ in range(_SHARDS)]

    def _shard(self, key: bytes) -> bytearray:
        return self._shards[(key[0] << 8 | key[1]) % _SHARDS]

    def __contains__(self, key: bytes) -> bool:
        return key in self._shard(key)

    def add(self, keys: bytes) -> None:
        """Remember one key, or several concatenated."""
        for start in range(0, len(keys), KEY_BYTES):
            key = keys[start : start + KEY_BYTES]
            shard = self._shard(key)
            shard += key
            if len(shard) > _SHARD_BYTES:
                del shard[:KEY_BYTES]
