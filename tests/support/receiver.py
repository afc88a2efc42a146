"""A Forward receiver written from the protocol's text, with no code of afterpod's or msgpack's.

It is strict: whatever the Forward Protocol Specification v1 does not allow lands in `faults`.
"""

import hashlib
import io
import os
import socket
import struct
import threading
from contextlib import suppress
from typing import NamedTuple

_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_SIZED = {
    0xC4: ("bin", 1), 0xC5: ("bin", 2), 0xC6: ("bin", 4),
    0xD9: ("str", 1), 0xDA: ("str", 2), 0xDB: ("str", 4),
    0xDC: ("array", 2), 0xDD: ("array", 4), 0xDE: ("map", 2), 0xDF: ("map", 4),
}  # fmt: skip


class EventTime(NamedTuple):
    seconds: int
    nanoseconds: int


class Entry(NamedTuple):
    tag: str
    time: EventTime
    record: dict


def read_value(stream):
    def take(count):
        if len(data := stream.read(count)) < count:
            raise EOFError
        return data

    [code] = take(1)
    if code < 0x80 or code >= 0xE0:
        return code if code < 0x80 else code - 256
    if code in _CONSTANTS:
        return _CONSTANTS[code]
    if number := _NUMBERS.get(code):
        return struct.unpack(f">{number}", take(struct.calcsize(number)))[0]
    if code == 0xD7:
        assert take(1) == b"\0", "an extension that is no EventTime"
        return EventTime(*struct.unpack(">II", take(8)))
    if code < 0xC0:
        form = "map" if code < 0x90 else "array" if code < 0xA0 else "str"
        size = code & (0x1F if form == "str" else 0x0F)
    else:
        form, size = _SIZED[code][0], int.from_bytes(take(_SIZED[code][1]))
    if form == "map":
        return {read_value(stream): read_value(stream) for _ in range(size)}
    if form == "array":
        return [read_value(stream) for _ in range(size)]
    return take(size) if form == "bin" else take(size).decode()


def _text(value):
    data = value.encode()
    return b"\xd9" + bytes([len(data)]) + data


def _sha512(*parts):
    return hashlib.sha512("".join(parts).encode()).hexdigest()


class StrictReceiver:
    """A context manager. It acknowledges only while `acking` is set."""

    def __init__(self, port=0, key=None, acks=True):
        self.entries, self.faults, self.sizes = [], [], []
        self.acking = threading.Event()
        if acks:
            self.acking.set()
        self._key = key
        self._listener = socket.create_server(("127.0.0.1", port))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._connections = []
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def records(self):
        return [entry.record for entry in self.entries]

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connections.append(self._listener.accept()[0])
                serve = threading.Thread(target=self._serve, args=self._connections[-1:])
                serve.daemon = True
                serve.start()

    def _serve(self, connection):
        try:
            with suppress(EOFError, OSError), connection, connection.makefile("rb") as stream:
                if self._key:
                    self._shake_hands(connection, stream)
                while True:
                    if chunk := self._take(*read_value(stream)):
                        self.acking.wait()
                        connection.sendall(b"\x81" + _text("ack") + _text(chunk))
        except Exception as fault:
            self.faults.append(repr(fault))

    def _shake_hands(self, connection, stream):
        nonce = os.urandom(8).hex()
        options = b"\x82" + _text("nonce") + _text(nonce) + _text("auth") + _text("")
        connection.sendall(b"\x92" + _text("HELO") + options)
        ping, host, salt, proof, user, password = read_value(stream)
        assert (ping, user, password) == ("PING", "", "")
        assert proof == _sha512(salt, host, nonce, self._key)
        reply = [_text("PONG"), b"\xc3", _text(""), _text("strict")]
        connection.sendall(
            b"".join([b"\x95", *reply]) + _text(_sha512(salt, "strict", nonce, self._key))
        )

    def _take(self, tag, body, *rest):
        if isinstance(body, EventTime):  # Message mode
            entries, [options] = [[body, rest[0]]], rest[1:] or [{}]
        else:  # PackedForward
            [options], packed, entries = rest, io.BytesIO(body), []
            while packed.tell() < len(body):
                entries.append(read_value(packed))
            assert options["size"] == len(entries)
            self.sizes.append(len(body))
        assert isinstance(tag, str)
        assert options.keys() <= {"size", "chunk"}
        for time, record in entries:
            assert isinstance(time, EventTime)
            assert time.nanoseconds < 10**9
            assert all(isinstance(key, str) for key in record.keys())  # noqa: SIM118
        self.entries += [Entry(tag, *entry) for entry in entries]
        return options.get("chunk")

    def hang_up(self):
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()
        self.acking.set()
        assert not self.faults
