"""The collections that hold the pod history's state, and track what must be committed."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")
# The committed changes whose keys start with a prefix.
Saved = Callable[[str], Mapping[str, bytes]]

_encode = msgspec.msgpack.Encoder().encode


class Changes(dict[str, bytes | None]):
    """What has yet to be committed. None deletes its key."""

    def take(self) -> dict[str, bytes | None]:
        taken = dict(self)
        self.clear()
        return taken


class Table(Generic[T]):
    """Values kept encoded, in a third of the memory, with every change noted for the next commit.

    A value that was read is a copy: store it again after changing it.
    """

    def __init__(
        self,
        name: str,
        value_type: type[T],
        changes: Changes,
        saved: Saved,
        keep: int | None = None,
    ) -> None:
        self.name = name
        self._decode = msgspec.msgpack.Decoder(value_type).decode
        self._values = {key.partition("/")[2]: value for key, value in saved(f"{name}/").items()}
        self._changes = changes
        self.retired: Recent[None] = Recent(keep)

    def uids(self) -> list[str]:
        return list(self._values)

    def get(self, key: str) -> T | None:
        encoded = self._values.get(key)
        return None if encoded is None else self._decode(encoded)

    def __getitem__(self, key: str) -> T:
        return self._decode(self._values[key])

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __setitem__(self, key: str, value: T) -> None:
        # The copy drops the spare capacity that the encoder leaves in its buffer.
        encoded = bytes(memoryview(_encode(value)))
        if self._values.get(key) != encoded:
            self._values[key] = self._changes[f"{self.name}/{key}"] = encoded

    def edit(self, edit: Callable[[str, bytes], bytes], keys: Iterable[str]) -> None:
        """Repeat an edit that was made to these keys in the saved state."""
        for key in keys:
            name, _, own = key.partition("/")
            if name == self.name and own in self._values:
                self._values[own] = edit(key, self._values[own])

    def retire(self, key: str) -> str | None:
        """Keeps a value only while it is among the `keep` last retired. Returns a key that went."""
        if oldest := self.retired.add(key, None):
            self.discard(oldest)
        return oldest

    def discard(self, key: str) -> None:
        if self._values.pop(key, None) is not None:
            self._changes[f"{self.name}/{key}"] = None


class Recent(OrderedDict[str, T]):
    """The newest `limit` items."""

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self._limit = limit

    def add(self, key: str, value: T) -> str | None:
        """Adds an item, and returns the key that was evicted for it, if any."""
        self[key] = value
        self.move_to_end(key)
        return self.popitem(last=False)[0] if self._limit and len(self) > self._limit else None
