"""Keys, users and certificates for the tests, and the flags that name them."""

import subprocess

from support import writing

KEY, PASSWORD = "example-key", "example-password"  # as in the recordings


def make_certificate(folder, name, ca=None, is_ca=False):
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2"
    command += f" -subj /CN={name} -keyout {name}.key -out {name}.crt"
    if ca:
        command += f" -CA {ca}.crt -CAkey {ca}.key -addext basicConstraints=CA:{str(is_ca).upper()}"
        command += " -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def listening_flags(pki):
    return (
        f"--shared-key-file {pki}/key --users-file {pki}/users --tls-cert {pki}/server.crt "
        f"--tls-key {pki}/server.key --tls-client-ca {pki}/ca.crt"
    ).split()


def sending_flags(pki, **changed):
    flags = {
        "shared_key_file": pki / "key",
        "emit_user": "alice",
        "emit_password_file": pki / "password",
        "emit_tls_ca": pki / "ca.crt",
        "emit_tls_cert": pki / "client.crt",
        "emit_tls_key": pki / "client.key",
    } | {k: pki / v if v and k != "emit_tls_name" else v for k, v in changed.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value]


def archive_with_an_ending(folder, pod):
    with writing.opened(folder / "node") as writer:
        writer.commit([writing.ending("team", pod)])
    return folder / "node"
