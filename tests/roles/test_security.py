"""The handshake and TLS: with recordings, and between afterpods."""

import hashlib
import socket
import ssl

import msgpack
import pytest

from afterpod.forward import handshake
from afterpod.forward.framing import Framer, ProtocolError, open_message
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address
from afterpod.transport.authenticator import Authenticator
from afterpod.transport.security import SecuritySettings
from support import RECORDINGS
from support.credentials import (
    KEY,
    PASSWORD,
    archive_with_an_ending,
    listening_flags,
    make_certificate,
    sending_flags,
)
from support.product import afterpod, eventually
from support.roles import emitter
from support.sender import Receiver, Sender, message, pod_tag

NONCE, USER_SALT = bytes(range(0xF0, 0x100)), b"0123456789abcdef"
USERS = {b"alice": PASSWORD.encode()}
CAPTURES = ["fluentbit-shared-key", "fluentbit-shared-key-user", "fluentd-shared-key-user"]


def capture(name):
    client = (RECORDINGS / "forward" / f"{name}.bin").read_bytes()
    server = msgpack.Unpacker(raw=True)
    server.feed((RECORDINGS / "forward" / f"{name}.server.bin").read_bytes())
    return client, list(server)


@pytest.mark.parametrize("name", CAPTURES)
def test_a_recorded_client_gets_the_recorded_replies(name):
    client, (helo, pong, ack) = capture(name)
    users = USERS if "user" in name else {}
    challenge = handshake.Challenge(KEY.encode(), users, NONCE, USER_SALT, name=pong[3])
    ping, rest = handshake.first_reply(client)
    assert all(handshake.first_reply(client[:n]) is None for n in range(len(client) - len(rest)))
    [frame] = Framer().feed(rest)
    replies = challenge.helo(), challenge.pong(ping), open_message(frame).ack
    assert [msgpack.unpackb(reply, raw=True) for reply in replies] == [helo, pong, ack]


@pytest.mark.parametrize("name", CAPTURES[1:])
def test_our_ping_is_the_recorded_clients(name):
    client, (helo, pong, _) = capture(name)
    ping, _ = handshake.first_reply(client)
    response = handshake.Response(KEY.encode(), *USERS.items(), salt=ping[2], name=ping[1])
    assert msgpack.unpackb(response.ping(helo), raw=True) == ping
    response.check(pong)
    for false in ([*pong[:4], b"0" * 128], [*pong[:3], ping[1], ping[3]]):  # our own proof back
        with pytest.raises(ProtocolError, match="does not have our shared key"):
            response.check(false)


@pytest.mark.parametrize(
    ("key", "users", "nonce"),
    [
        (b"another", USERS, NONCE),
        (KEY.encode(), {b"alice": b"another"}, NONCE),
        (KEY.encode(), {b"bob": PASSWORD.encode()}, NONCE),
        (KEY.encode(), USERS, b"a later connection"),
    ],
)
def test_a_recorded_client_fails_against_other_secrets(key, users, nonce):
    ping, _ = handshake.first_reply(capture("fluentd-shared-key-user")[0])
    with pytest.raises(ProtocolError, match="mismatch"):
        handshake.Challenge(key, users, nonce, USER_SALT).pong(ping)


@pytest.fixture(scope="module")
def guarded(pki):
    with Receiver(pki / "archive", *listening_flags(pki)) as daemon:
        yield daemon
    assert KEY not in daemon.log
    assert PASSWORD not in daemon.log


def test_an_afterpod_authenticates_with_key_user_and_certificate(pki, guarded, tmp_path):
    archive = archive_with_an_ending(tmp_path, "welcome")
    with emitter(archive, f"127.0.0.1:{guarded.port}", *sending_flags(pki)):
        eventually(lambda: guarded.records(pod="welcome"))


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"shared_key_file": "wrong"}, "it refused us: shared key mismatch"),
        ({"emit_password_file": "wrong"}, "it refused us: username/password mismatch"),
        (dict.fromkeys(["shared_key_file", "emit_user", "emit_password_file"]), "a shared key"),
        ({"emit_tls_ca": "stranger.crt"}, "its certificate was refused"),
        ({"emit_tls_name": "other.example"}, "Hostname mismatch"),
        (dict.fromkeys(["emit_tls_cert", "emit_tls_key"]), "TLS"),
        ({"emit_tls_cert": "stranger.crt", "emit_tls_key": "stranger.key"}, "TLS"),
    ],
)
def test_with_one_thing_wrong_nothing_is_written(changed, said, pki, guarded, tmp_path):
    archive = archive_with_an_ending(tmp_path, "unwelcome")
    with emitter(archive, f"127.0.0.1:{guarded.port}", *sending_flags(pki, **changed)) as node:
        eventually(lambda: "cannot send" in node.log)
    assert said in node.log
    assert not guarded.records(pod="unwelcome")
    assert not any(secret in node.log for secret in (KEY, PASSWORD, "not-it"))


def test_a_tls_port_takes_nothing_in_the_clear(guarded):
    with Sender(guarded.port) as sender:
        sender.socket.sendall(message(pod_tag("clear"), ["text"], "chunk"))
        assert b"chunk" not in sender.socket.makefile("rb").read()
    eventually(lambda: guarded.drops("tls-failed"))
    assert not guarded.records("clear")


def test_the_handshake_is_bounded_and_only_a_ping_passes_it(tmp_path):
    with Receiver(tmp_path / "archive", env={"AFTERPOD_SHARED_KEY": KEY}) as daemon:
        silent = Sender(daemon.port)
        for first in (message(pod_tag(), ["no key"], "a"), b"\x96\xdb\x7f\0\0\0" + bytes(4096)):
            with Sender(daemon.port) as sender:
                assert b"HELO" in sender.socket.recv(4096)
                sender.socket.sendall(first)
                assert sender.reply()[:2] == ["PONG", False]
        eventually(lambda: daemon.drops("handshake-failed") == 2)

        with Sender(daemon.port) as sender:  # which sends on without waiting for the PONG
            nonce = msgpack.unpackb(sender.socket.recv(4096), raw=True)[1][b"nonce"]
            proof = hashlib.sha512(b"salthost" + nonce + KEY.encode()).hexdigest()
            ping = msgpack.packb(["PING", "host", "salt", proof, "", ""])
            sender.socket.sendall(ping + message(pod_tag(), ["with the key"], "b"))
            assert (sender.reply()[:2], sender.reply()) == (["PONG", True], {"ack": "b"})

        with silent:
            silent.socket.makefile("rb").read()  # until it is closed
        assert daemon.drops("handshake-failed") == 3
        assert daemon.messages() == ["with the key"]


def test_a_renewed_certificate_is_served_without_a_restart(tmp_path):
    def is_signed_by(ca):
        context = ssl.create_default_context(cafile=tmp_path / f"{ca}.crt")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        with (
            socket.create_connection(("127.0.0.1", daemon.port)) as plain,
            context.wrap_socket(plain, server_hostname="localhost") as secure,
        ):
            return (("commonName", ca),) in secure.getpeercert()["issuer"]

    for name, ca in {"old": None, "new": None, "server": "old"}.items():
        make_certificate(tmp_path, name, ca)
    flags = "--tls-cert", tmp_path / "server.crt", "--tls-key", tmp_path / "server.key"
    with Receiver(tmp_path / "archive", *flags) as daemon:
        (tmp_path / "server.key").write_text("half written")
        assert is_signed_by("old")
        make_certificate(tmp_path, "server", "new")
        assert is_signed_by("new")


def test_listening_beyond_loopback_takes_a_key_or_client_certificates_or_the_flag(pki):
    everywhere = [Address("127.0.0.1", 1), Address("0.0.0.0", 1)]
    with pytest.raises(UsageError, match=r"reach 0\.0\.0\.0:1 .* --allow-unauthenticated"):
        Authenticator(SecuritySettings(), everywhere)
    Authenticator(SecuritySettings(allow_unauthenticated=True), everywhere)
    Authenticator(SecuritySettings(shared_key_file=pki / "key"), everywhere)
    tls = {"tls_cert": pki / "server.crt", "tls_key": pki / "server.key"}
    Authenticator(SecuritySettings(**tls, tls_client_ca=pki / "ca.crt"), everywhere)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--shared-key-file /dev/null", "/dev/null is empty"),
        ("--shared-key-file absent", "cannot read absent"),
        ("--users-file users", "--users-file needs --shared-key-file"),
        ("--shared-key-file key --users-file password", "not NAME:PASSWORD"),
        ("--tls-client-ca ca.crt", "--tls-client-ca needs --tls-cert"),
        ("--tls-cert server.crt --tls-key client.key", "key values mismatch"),
    ],
)
def test_broken_secrets_stop_the_start(flags, said, pki, tmp_path):
    own = "--no-cluster", "--archive", tmp_path / "archive", "--listen", f"unix:{tmp_path}/s"
    done = afterpod("run", *own, *flags.split(), check=False, cwd=pki)
    assert done.returncode
    assert said in done.stderr
    assert PASSWORD not in done.stderr
