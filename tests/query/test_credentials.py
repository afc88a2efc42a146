"""Credentials are masked in all that afterpod derives or sends on, and logs stay as printed."""

import json

import pytest

from afterpod.forward.record_encoder import entry_groups
from afterpod.records import KINDS, Diagnosis, Exit
from afterpod.runtime.credentials import masked

S = "Hunter2Secret9"
URL = f"postgresql://etl:{S}@db/prod"
# Built from parts, so that no scanner takes this file for a leak.
TOKENS = [
    prefix + "aB3dE6" * 6
    for prefix in ("ghp_", "github_pat_", "glpat-", "hf_", "sk-proj-", "xoxb-", "AIza", "eyJ")
] + ["AKIA" + "A2B3" * 4]


@pytest.mark.parametrize(
    "text",
    [
        "could not connect to postgresql://etl:§@db:5432/prod",
        "redis://:§@cache/0",
        "fatal: unable to access 'https://ann@corp.example:§@git.example/a.git/'",
        "GET https://b.example/o?X-Amz-Signature=§&x-id=GetObject",
        "https://a.example/?user=ann&access_token=§",
        "jdbc:oracle:thin:scott/§@db:1521/prod",
        "no route to etl:§@db.example:5432",
        "invalid token '§'",
        "OPENAI_KEY=§",
        "sshpass -p§ ssh",
        "dial etl:§@tcp(db:3306)/prod",
        "Command '['pg_dump', '--password=§']' failed",
        "Command '['tool', '--api-key', '§', '-v']' failed",
        "+ tool --hf-token § --epochs 3",
        "mysql -u root -p§ prod",
        "docker login -u ann -p § registry",
        "['sshpass', '-p', '§', 'ssh']",
        "curl -u ann:§ https://a.example",
        "skopeo inspect --creds ann:§ docker://a.example/b",
        "ldapsearch -D cn=ann -w § -b dc=example",
        "password\t§",
        "next=%2Flogin%3Fpassword%3D§%26user%3Dann",
        "Authorization: Bearer §",
        "{'Authorization': 'Basic §', 'Accept': '*/*'}",
        "X-Api-Key: §",
        "PRIVATE-TOKEN: §",
        "Cookie: §",
        "PGPASSWORD=§ psql",
        "export AWS_SECRET_ACCESS_KEY=§",
        "DB_PASS = '§'",
        "password = §",
        "Server=db;Uid=sa;Pwd=§;Encrypt=no",
        "connect(host='db', password=\"§\", port=5432)",
        '{"client_secret": "§", "n": 1}',
        r'{"msg": "bad config {\"password\": \"§\"}"}',
        '{"name":"DB_PASSWORD","value":"§"}',
        "  password: §",
        "os.environ['HF_TOKEN'] = '§'",
        "requests.get(url, auth=('ann', '§'))",
        "CREATE USER a IDENTIFIED BY '§';",
        "Incorrect API key provided: §",
        "-----BEGIN RSA PRIVATE KEY-----§-----END RSA PRIVATE KEY-----",
    ],
)
def test_only_the_credential_is_masked(text):
    secret = f"sid={S}" if text.startswith("Cookie") else S
    expected = text.replace("§", "[redacted]")
    assert masked(text.replace("§", secret)) == expected
    assert masked(expected) == expected


@pytest.mark.parametrize("token", TOKENS)
def test_a_token_is_known_by_its_shape(token):
    assert masked(f"401 for {token}, giving up") == "401 for [redacted], giving up"


@pytest.mark.parametrize(
    "text",
    [
        "mysql://u:p@ss/w#rdX@db/a",
        "password=a,b;c&dX next",
        "password='two wordsX'",
        'password="a\\"bX"',
        "password=1234X",
        "password: swordfishX",
        "\x1b[33mpassword\x1b[0m=\x1b[35mX\x1b[0m",
        "cut by an earlier release: postgres://etl:HunX…",
        "aB3dE6gX" * 8,
    ],
)
def test_no_part_of_an_awkward_credential_is_left(text):
    assert "X" not in masked(text)


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=4096, num_tokens: 12345678, tokenizer=bert",
        "KeyError: 'token'",
        "KeyError: 'password'",
        "pad_token='[PAD]', eos_token=</s>, eos_token_id=2, use_auth_token=True, token=None",
        "SyntaxError: Unexpected token: '}'",
        "invalid token: expired",
        "failed to get token: context deadline exceeded",
        'FATAL: password authentication failed for user "etl"',
        "Access denied for user 'root'@'10.0.0.1' (using password: YES)",
        'secret "db-credentials-v2" not found',
        "couldn't find key password in Secret ml/db",
        "error: --password is required",
        "error: argument --token: expected one argument",
        "usage: train.py [--token TOKEN] [--password-file FILE]",
        "--password-file=/run/secrets/db secretName=db",
        "--- PASS: TestLogin2Factor (0.00s) pass=12 fail=1",
        "PWD=/app CACHE_KEY=linux-py311 mailto:ann@corp.example",
        "password = os.environ['DB_PASSWORD']",
        "http://registry:5000/trainer@sha256:0123abcd and https://host:8443/users/@ann",
        "ssh://git@host:22/repo abfss://data@account.dfs.example/a",
        "docker run -u 1000:1000 -p 8080:80 image",
        "pod task-sk-0123456789-abcdefghijklmnop failed in hf_hub_download_with_many_retries",
        "Authorization: failed for this user",
        "0123456789abcdef" * 4,
        "\x1b[31mno token here\x1b[0m",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert masked(text) == text


def test_a_diagnosis_is_masked_before_it_is_cut_and_the_log_is_not(scene):
    errors = [f"ValueError: {'x' * (width - 35)} {URL}" for width in (300, 1000)]
    for number, error in enumerate(errors):
        pod = scene.pod(f"train-{number}").start().prints(error, at=9).exit(1)
        pod.event("Unhealthy", f"probe said: api_key: {S}", 5, "Warning")
    scene.pod("train-2").start().exit(1, message=f"no route to {URL}")
    scene.commit()
    for name in "train-0", "train-1", "train-2":
        for options in ("--all",), ("-o", "json"), ("-o", "html"):
            assert S[:4] not in scene.ask("why", name, *options).stdout
    assert S[:4] not in "".join(p.read_text() for p in scene.root.glob("ml/*.events.jsonl"))
    assert URL in scene.ask("logs", "train-0").stdout


def test_what_an_earlier_release_stored_is_masked_when_it_is_shown_or_sent(scene):
    scene.pod("other").start().prints(URL)
    pod = scene.pod().start()  # its log has expired, so the stored diagnosis stands
    own = {"time": scene.time(9), "namespace": "ml", "pod": pod.name, "uid": pod.uid}
    own |= {"container": "main", "restart": 0, "message": f"OSError: {URL}"}
    scene.add(Exit(**own, exit_code=1, termination_message=URL))
    scene.add(Diagnosis(**own, excerpt=[URL], signature="s"))
    pod.exit(1)
    scene.commit()
    for verb in ("why", "train", "--all"), ("why", "train", "-o", "json"), ("ls", "--failed"):
        shown = scene.ask(*verb).stdout
        assert "etl:[redacted]@db" in shown
        assert S not in shown
    for family, is_there in ("events", False), ("logs", True):
        [path] = scene.root.glob(f"ml/*.{family}.jsonl")
        groups, _ = entry_groups(path.read_bytes(), "ml", "source", 0, KINDS)
        assert S in path.read_text()
        assert (S in json.dumps([group.records for group in groups])) == is_there
