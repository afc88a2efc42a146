"""The settings, secrets and TLS contexts that authenticate Forward connections in both directions.

A secret comes from a file or the environment, never from a flag, which `ps` would show.
"""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import setting
from afterpod.runtime.user_files import lines_of, secret_in


def _secret(path: Path | None, variable: str) -> bytes | None:
    if path is None:
        if os.environ.get(variable) == "":  # as from a Secret that was left unfilled
            raise UsageError(f"{variable} is set but empty")
        return os.environb.get(variable.encode())
    return os.fsencode(secret_in(path))


@dataclass(frozen=True)
class SecuritySettings:
    shared_key_file: Path | None = setting(
        None,
        "The Forward shared key, to listen and to send. [default: $AFTERPOD_SHARED_KEY]",
        "FILE",
        Path,
    )
    users_file: Path | None = setting(
        None,
        "Also require senders to log in as a user in this file of NAME:PASSWORD lines.",
        "FILE",
        Path,
    )
    tls_cert: Path | None = setting(None, "Listen with TLS and this certificate.", "FILE", Path)
    tls_key: Path | None = setting(None, "The private key of --tls-cert.", "FILE", Path)
    tls_client_ca: Path | None = setting(
        None, "Require a client certificate signed by this CA.", "FILE", Path
    )
    allow_unauthenticated: bool = setting(
        False, "Allow listening beyond loopback without a key or client certificates."
    )
    emit_shared_key_file: Path | None = setting(
        None, "Use a different shared key to send.", "FILE", Path
    )
    emit_no_key: bool = setting(False, "Use the shared key only to listen.")
    emit_user: str | None = setting(None, "Send as this user.", "NAME")
    emit_password_file: Path | None = setting(
        None, "The password of --emit-user. [default: $AFTERPOD_EMIT_PASSWORD]", "FILE", Path
    )
    emit_tls: bool = setting(False, "Send with TLS. Each other --emit-tls flag implies this.")
    emit_tls_ca: Path | None = setting(
        None, "The CA of the receiver's certificate. [default: the system's]", "FILE", Path
    )
    emit_tls_name: str | None = setting(
        None, "The name in the receiver's certificate. [default: its host]", "NAME"
    )
    emit_tls_cert: Path | None = setting(None, "Send with this client certificate.", "FILE", Path)
    emit_tls_key: Path | None = setting(None, "The private key of --emit-tls-cert.", "FILE", Path)

    def __post_init__(self) -> None:
        for name, needed in (
            ("tls_key", "tls_cert"),
            ("tls_client_ca", "tls_cert"),
            ("emit_tls_key", "emit_tls_cert"),
            ("emit_password_file", "emit_user"),
        ):
            if getattr(self, name) and not getattr(self, needed):
                raise UsageError(f"--{name} needs --{needed}".replace("_", "-"))
        if self.emit_tls_name == "":  # asyncio would then check no name at all
            raise UsageError("--emit-tls-name is empty")
        if self.emit_no_key and self.emit_shared_key_file:
            raise UsageError("--emit-no-key and --emit-shared-key-file contradict each other")

    def listening_key(self) -> bytes | None:
        key = _secret(self.shared_key_file, "AFTERPOD_SHARED_KEY")
        if self.users_file and not key:
            raise UsageError(
                "--users-file needs --shared-key-file: users are part of its handshake"
            )
        return key

    def users(self) -> dict[bytes, bytes]:
        users = {}
        for line in lines_of(self.users_file).values() if self.users_file else ():
            if line.startswith("#"):  # or a user who was commented out could still log in
                continue
            name, _, password = os.fsencode(line).partition(b":")
            if not (name and password):
                raise UsageError(f"{self.users_file} has a line that is not NAME:PASSWORD")
            users[name] = password
        if self.users_file and not users:  # no users would mean that no login is needed
            raise UsageError(f"{self.users_file} has no NAME:PASSWORD line")
        return users

    def sending_key(self) -> bytes | None:
        path = self.emit_shared_key_file or self.shared_key_file
        key = None if self.emit_no_key else _secret(path, "AFTERPOD_SHARED_KEY")
        if self.emit_user and not key:
            raise UsageError("--emit-user needs --shared-key-file: users are part of its handshake")
        return key

    def sending_user(self) -> tuple[bytes, bytes] | None:
        if not self.emit_user:
            return None
        if not (password := _secret(self.emit_password_file, "AFTERPOD_EMIT_PASSWORD")):
            raise UsageError("--emit-user needs --emit-password-file or AFTERPOD_EMIT_PASSWORD")
        return os.fsencode(self.emit_user), password

    def listening_tls(self) -> "ReloadingTls | None":
        files = self.tls_cert, self.tls_key, self.tls_client_ca
        return ReloadingTls(ssl.PROTOCOL_TLS_SERVER, *files) if self.tls_cert else None

    def sending_tls(self) -> "ReloadingTls | None":
        files = self.emit_tls_cert, self.emit_tls_key, self.emit_tls_ca
        is_wanted = self.emit_tls or self.emit_tls_name or any(files)
        return ReloadingTls(ssl.PROTOCOL_TLS_CLIENT, *files) if is_wanted else None


class ReloadingTls:
    """An SSL context that is reloaded when its files change, as when a certificate is renewed."""

    def __init__(self, side: int, cert: Path | None, key: Path | None, ca: Path | None) -> None:
        self._side, self._cert, self._key, self._ca = side, cert, key, ca
        self._version = self._version_on_disk()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        try:
            if (version := self._version_on_disk()) != self._version:
                self._context, self._version = self._load(), version
        except AfterpodError as error:
            metrics.warn("tls-files", f"{error}; still using the files loaded earlier")
        return self._context

    def _version_on_disk(self) -> list[tuple[int, int]]:
        try:
            found = [path.stat() for path in (self._cert, self._key, self._ca) if path]
        except OSError as error:
            raise AfterpodError(f"cannot read {error.filename}: {error.strerror}") from None
        return [(status.st_ino, status.st_mtime_ns) for status in found]

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(self._side)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            what = f"the CA {self._ca}"
            if self._ca:
                context.load_verify_locations(self._ca)
                context.verify_mode = ssl.CERT_REQUIRED
            elif self._side == ssl.PROTOCOL_TLS_CLIENT:
                context.load_default_certs()
            what = f"the certificate {self._cert} with the key {self._key or self._cert}"
            if self._cert:
                context.load_cert_chain(self._cert, self._key, self._refuse_passphrase)
        except OSError as error:
            raise AfterpodError(f"cannot load {what}: {describe(error)}") from None
        return context

    def _refuse_passphrase(self) -> str:
        """Reject an encrypted key, or OpenSSL would prompt for its passphrase on the terminal."""
        raise AfterpodError(
            f"the key {self._key or self._cert} is encrypted: give an unencrypted one"
        )


def describe(error: OSError) -> str:
    """Describe a socket or TLS error, without Python's error codes and source lines."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was refused: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS: {(error.reason or 'not valid PEM').lower().replace('_', ' ')}"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error) or "the connection was closed"
