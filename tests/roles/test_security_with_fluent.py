"""The real Fluent Bit and fluentd, with key, user and certificates, in both directions."""

import pytest

from support.credentials import (
    KEY,
    PASSWORD,
    archive_with_an_ending,
    listening_flags,
    sending_flags,
)
from support.fluent import Fluent, needs
from support.product import eventually, free_port
from support.roles import emitter, printed_by
from support.sender import Receiver, pod_tag

SENDS = {
    "fluent-bit": """
[INPUT]
    Name dummy
    Tag {tag}
[OUTPUT]
    Name forward
    Match *
    Port {port}
    Require_ack_response On
    Shared_Key {key}
    Username alice
    Password {password}
    tls On
    tls.ca_file {pki}/ca.crt
    tls.crt_file {pki}/client.crt
    tls.key_file {pki}/client.key
""",
    "fluentd": """
<source>
  @type sample
  tag {tag}
</source>
<match kube.**>
  @type forward
  require_ack_response true
  transport tls
  tls_cert_path {pki}/ca.crt
  tls_client_cert_path {pki}/client.crt
  tls_client_private_key_path {pki}/client.key
  <security>
    self_hostname node
    shared_key {key}
  </security>
  <server>
    name localhost
    host 127.0.0.1
    port {port}
    username alice
    password {password}
  </server>
  <buffer>
    flush_interval 1
  </buffer>
</match>
""",
}
LISTENS = {
    "fluent-bit": """
[INPUT]
    Name forward
    Listen 127.0.0.1
    Port {port}
    Shared_Key {key}
    Self_Hostname collector
    Security.Users alice {password}
    tls On
    tls.ca_file {pki}/ca.crt
    tls.crt_file {pki}/server.crt
    tls.key_file {pki}/server.key
[OUTPUT]
    Name stdout
    Match *
    Format json_lines
""",
    "fluentd": """
<source>
  @type forward
  bind 127.0.0.1
  port {port}
  <transport tls>
    cert_path {pki}/server.crt
    private_key_path {pki}/server.key
    ca_path {pki}/ca.crt
    client_cert_auth true
  </transport>
  <security>
    self_hostname collector
    shared_key {key}
    user_auth true
    <user>
      username alice
      password {password}
    </user>
  </security>
</source>
<match afterpod.**>
  @type stdout
  <format>
    @type json
  </format>
</match>
""",
}
with_each_fluent = pytest.mark.parametrize(
    "program", [pytest.param(name, marks=needs(name)) for name in SENDS]
)


@with_each_fluent
def test_fluent_gets_in_over_tls_only_with_the_right_key(program, pki, tmp_path):
    with Receiver(tmp_path / "archive", *listening_flags(pki)) as daemon:
        values = {"tag": pod_tag(), "port": daemon.port, "password": PASSWORD, "pki": pki}
        with Fluent(program, SENDS[program].format(key="not-it", **values), tmp_path) as fluent:
            eventually(lambda: "shared key mismatch" in fluent.log, 60)
        assert not daemon.records()
        with Fluent(program, SENDS[program].format(key=KEY, **values), tmp_path):
            eventually(lambda: daemon.records("team"), 60)


@with_each_fluent
def test_afterpod_gets_into_fluent_over_tls_only_with_the_right_key(program, pki, tmp_path):
    port, archive = free_port(), archive_with_an_ending(tmp_path, "train")
    config = LISTENS[program].format(port=port, key=KEY, password=PASSWORD, pki=pki)
    with Fluent(program, config, tmp_path) as fluent:
        wrong = sending_flags(pki, shared_key_file="wrong")
        with emitter(archive, f"127.0.0.1:{port}", *wrong) as node:
            eventually(lambda: "cannot send" in node.log)
            eventually(lambda: "key mismatch" in fluent.log)
        with emitter(archive, f"127.0.0.1:{port}", *sending_flags(pki)):
            eventually(lambda: printed_by(fluent))
        assert [record["kind"] for record in printed_by(fluent)] == ["end"]
