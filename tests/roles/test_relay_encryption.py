"""`--emit-tls-from-key`: TLS between afterpods that have only a shared key."""

import asyncio
import socket
import ssl

import msgpack
import pytest

from afterpod.forward import handshake
from afterpod.forward.framing import ProtocolError
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address
from afterpod.transport.authenticator import Authenticator
from afterpod.transport.certificates import tls_from_key
from afterpod.transport.forward_client import ForwardClient, SendError
from afterpod.transport.security import SecuritySettings
from support.credentials import KEY, archive_with_an_ending
from support.product import eventually
from support.proxy import Proxy
from support.roles import emitter
from support.sender import Receiver, Sender, message


def test_one_port_takes_encrypted_and_plain_senders(tmp_path):
    key = {"AFTERPOD_SHARED_KEY": KEY}
    with (
        Receiver(tmp_path / "archive", env=key) as archiver,
        Proxy("127.0.0.1", archiver.port) as wire,
    ):
        for pod, flags in (("plain-pod", []), ("hidden-pod", ["--emit-tls-from-key"])):
            archive = archive_with_an_ending(tmp_path / pod, pod)
            with emitter(archive, f"127.0.0.1:{wire.port}", *flags, env=key):
                eventually(lambda: archiver.records(pod=pod))  # noqa: B023
    assert b"plain-pod" in wire.carried
    assert b"hidden-pod" not in wire.carried


def test_neither_side_can_be_talked_out_of_tls():
    key = KEY.encode()
    listener = handshake.Challenge(key, {}, b"nonce", b"salt")
    sender = handshake.Response(key, None, b"salt", handshake.TLS_SENDER_NAME)
    ping = msgpack.unpackb(sender.ping(msgpack.unpackb(listener.helo(), raw=True)), raw=True)
    pong = msgpack.unpackb(listener.pong(ping), raw=True)
    sender.check(pong)
    with pytest.raises(ProtocolError, match="mismatch"):
        listener.pong([ping[0], handshake.SENDER_NAME, *ping[2:]])
    with pytest.raises(ProtocolError, match="does not have our shared key"):
        sender.check([*pong[:3], handshake.LISTENER_NAME, pong[4]])
    of_an_older_listener = listener.pong(
        msgpack.unpackb(
            handshake.Response(key, None, b"salt").ping([b"HELO", {b"nonce": b"nonce"}]), raw=True
        )
    )
    with pytest.raises(ProtocolError, match="cannot encrypt"):
        sender.check(msgpack.unpackb(of_an_older_listener, raw=True))


@pytest.mark.parametrize(
    ("signed_nonce", "salt", "name"),
    [
        (b"s-nonce", b"saltafterpod-sender", b"+tls"),
        (b"s-nonce", b"sal", b"tafterpod-sender+tls"),
        (b"more-s-nonce", b"salt", b"afterpod-sender+tlsmore-"),
        (b"-nonce", b"salt", b"afterpod-sender+tl"),
    ],
)
def test_a_proof_that_was_made_for_tls_opens_no_plain_connection(signed_nonce, salt, name):
    sender = handshake.Response(KEY.encode(), None, b"salt", handshake.TLS_SENDER_NAME)
    ping = msgpack.unpackb(sender.ping([b"HELO", {b"nonce": signed_nonce}]), raw=True)
    listener = handshake.Challenge(KEY.encode(), {}, b"s-nonce", b"salt")
    with pytest.raises(ProtocolError, match="altered"):
        listener.pong([b"PING", name, salt, *ping[3:]])


def padded(reply, clear_text):
    """The clear text begins past all that the handshake itself looks at."""
    return reply.ljust(handshake.MAX_HANDSHAKE_BYTES, b"\xc0") + clear_text


def test_a_listener_archives_nothing_that_came_before_tls(tmp_path):
    response = handshake.Response(KEY.encode(), None, b"salt", handshake.TLS_SENDER_NAME)
    with (
        Receiver(tmp_path / "archive", env={"AFTERPOD_SHARED_KEY": KEY}) as archiver,
        Sender(archiver.port) as sender,
    ):
        ping = response.ping(msgpack.unpackb(sender.socket.recv(4096), raw=True))
        sender.socket.sendall(padded(ping, message("kube.a", ["in clear text"])))
        response.check(msgpack.unpackb(sender.socket.recv(4096), raw=True))
        sender.socket = tls_from_key(KEY.encode(), ssl.PROTOCOL_TLS_CLIENT).wrap_socket(
            sender.socket
        )
        assert sender.deliver("kube.a", ["encrypted"])
        assert [record["message"] for record in archiver.records(kind="log")] == ["encrypted"]


def test_a_sender_believes_no_ack_that_came_before_tls(monkeypatch):
    def receive_without_an_ack(listener):
        challenge = handshake.Challenge(KEY.encode(), {}, b"nonce", b"salt")
        plain, _ = listener.accept()
        plain.sendall(challenge.helo())
        pong = challenge.pong(msgpack.unpackb(plain.recv(4096), raw=True))
        plain.sendall(padded(pong, msgpack.packb({"ack": "id"})))
        context = tls_from_key(KEY.encode(), ssl.PROTOCOL_TLS_SERVER)
        with context.wrap_socket(plain, server_side=True) as encrypted:
            encrypted.recv(4096)

    async def send(listener):
        client = ForwardClient(Address(*listener.getsockname()), SecuritySettings(), from_key=True)
        receiving = asyncio.create_task(asyncio.to_thread(receive_without_an_ack, listener))
        with pytest.raises(SendError, match="closed the connection without an ack"):
            await client.send([("id", message("kube.a", ["a line"], "id"))])
        await receiving

    monkeypatch.setenv("AFTERPOD_SHARED_KEY", KEY)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(send(listener))


def connect(client_context, server_context):
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(back, there)
    server = server_context.wrap_bio(there, back, server_side=True)
    for end in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    server.do_handshake()


def test_both_ends_of_the_tls_must_have_the_key():
    server = tls_from_key(b"ours", ssl.PROTOCOL_TLS_SERVER)
    connect(tls_from_key(b"ours", ssl.PROTOCOL_TLS_CLIENT), server)
    with pytest.raises(ssl.SSLCertVerificationError):
        connect(tls_from_key(b"another", ssl.PROTOCOL_TLS_CLIENT), server)
    without_a_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    without_a_certificate.check_hostname, without_a_certificate.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(ssl.SSLError, match="certificate"):
        connect(without_a_certificate, server)


def test_a_certificate_alone_is_not_enough_to_listen_beyond_loopback(pki):
    tls = {"tls_cert": pki / "server.crt", "tls_key": pki / "server.key"}
    everywhere = [Address("0.0.0.0", 1)]
    with pytest.raises(UsageError, match="with or without TLS"):
        Authenticator(SecuritySettings(**tls), everywhere)
    Authenticator(SecuritySettings(**tls, tls_client_ca=pki / "ca.crt"), everywhere)
