"""Makes certificates, so that nobody has to manage any.

Those who hold a shared key derive the same CA from it, and each signs a certificate of its own.
"""

import datetime
import functools
import hashlib
import ipaddress
import ssl
import tempfile
from collections.abc import Iterable
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

# No clock is wrong enough to refuse these. The end is RFC 5280's value for "does not expire".
_VALID_FROM = datetime.datetime(2000, 1, 1)
_VALID_UNTIL = datetime.datetime(9999, 12, 31, 23, 59, 59)
_CA_NAME = x509.Name.from_rfc4514_string("CN=afterpod-ca")
_NAME = x509.Name.from_rfc4514_string("CN=afterpod")
_USES = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
_PEM = serialization.Encoding.PEM


class Authority(NamedTuple):
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def derived_from(cls, secret: bytes) -> Self:
        # 31 bytes are always a valid number for the curve.
        digest = hashlib.pbkdf2_hmac("sha256", secret, b"afterpod certificate authority", 1000, 31)
        return cls(ec.derive_private_key(int.from_bytes(digest), ec.SECP256R1()))

    def certificate(self) -> bytes:
        """Make the CA's own. Each has another signature, and all are interchangeable."""
        signs_certificates = x509.KeyUsage(False, False, False, False, False, True, *[False] * 3)
        return self._signed(_CA_NAME, self.key, x509.BasicConstraints(True, 0), signs_certificates)

    def issue(self, hosts: Iterable[str]) -> tuple[bytes, bytes]:
        """Make a certificate for both ends of TLS, and its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName(map(_general_name, hosts))
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        certificate = self._signed(_NAME, key, names, x509.ExtendedKeyUsage(_USES))
        return certificate, key.private_bytes(_PEM, *plain)

    def _signed(
        self, name: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            _CA_NAME, name, key.public_key(), x509.random_serial_number(), _VALID_FROM, _VALID_UNTIL
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


@functools.cache
def tls_from_key(shared_key: bytes, side: int) -> ssl.SSLContext:
    """Make a context that accepts only a peer with the same shared key."""
    authority = Authority.derived_from(shared_key)
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authority.certificate().decode())
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` takes a key only from a file
        file.write(b"".join(authority.issue(["afterpod"])))
        context.load_cert_chain(file.name)
    return context
