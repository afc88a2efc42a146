"""No command, argument or environment value that Kubernetes or a runtime quotes is stored."""

import pytest

from afterpod.history.private_values import without_commands
from support.cases import check_archive
from support.failures import Story, running, terminated, waiting

SECRET = "hunter2"
RUNC = "OCI runtime create failed: runc create failed: unable to start container process: "
IN_POD = 'for Container "main" in Pod "p_ml(u)" failed - error: '

# Each message, and what must be left of it.
MESSAGES = [
    (f"Exec lifecycle hook ([sh -c login {SECRET}]) {IN_POD}command 'sh -c login {SECRET}' "
     'exited with 7: , message: "no route to host"', 'exited with 7: , message: "no route'),
    (f"Exec lifecycle hook ([sh -c x=$([ -f a ]) &&\nlogin '{SECRET}']) {IN_POD}command 'sh -c "
     f"x=$([ -f a ]) &&\nlogin '{SECRET}'' exited with 1: ", "exited with 1"),
    (f"Exec lifecycle hook ([sh -c login {SECRET} and then the message is cu", "lifecycle hook"),
    (f"Exec lifecycle hook ([login --key={SECRET}abc]) {IN_POD}command 'login --key={SECRET}abc' "
     f'exited with 1: bad key {SECRET}abc, message: "bad key {SECRET}abc"', "bad key"),
    (f"Exec lifecycle hook ([/opt/setup.sh {SECRET}]) {IN_POD}command '/opt/setup.sh {SECRET}' "
     "exited with 127: /opt/setup.sh: not found", "/opt/setup.sh: not found"),
    (f'HTTP lifecycle hook (/join/{SECRET}) {IN_POD}Get "http://10.0.0.1:80/join/{SECRET}": '
     "connection refused", "connection refused"),
    (f'Http lifecycle hook (stop?k={SECRET}) {IN_POD}Get http://10.0.0.1:80/stop?k={SECRET}: EOF',
     "EOF"),
    (f"couldn't find port: web in &Container{{Name:main,Env:[]EnvVar{{Value:{SECRET}}}}}", "web"),
    (f"Cannot run handler: invalid handler: &LifecycleHandler{{Exec:[{SECRET}]}}", "Cannot run"),
    (f'Liveness probe failed: command timed out: "redis-cli -a {SECRET} ping" timed out after 1s',
     "timed out after 1s"),
    (f'Readiness probe failed: command "sh -c \\"x {SECRET}\\"" timed out', "timed out"),
    (f"Liveness probe errored: command mysqladmin -p{SECRET} ping timed out", "timed out"),
    (f'Startup probe failed: Get "http://10.0.0.1:80/up?key={SECRET}": EOF', "/up?[redacted]"),
    (f"error executing command [login {SECRET}], exit code 1", "exit code 1"),
    (f'{RUNC}exec: "train --key {SECRET}": executable file not found in $PATH: unknown',
     'exec: "train [redacted]": executable file not found'),
    (f'{RUNC}exec: "KEY={SECRET}": executable file not found in $PATH', "not found"),
    (f'{RUNC}exec: "/bin/train -k {SECRET}": stat /bin/train -k {SECRET}: no such file or '
     "directory: unknown", "no such file"),
    (f'starting container process caused "exec: \\"train -k {SECRET}\\": executable file not '
     'found in $PATH": unknown', "executable file not found"),
    (f'{RUNC}invalid environment variable "KEY={SECRET}\\x00": contains nul byte', "nul byte"),
    (f'{RUNC}environment variable value can\'t contain null(\\x00): "KEY={SECRET}\\x00": unknown',
     '"KEY=[redacted]": unknown'),
    (f"Error response from daemon: invalid environment variable: ={SECRET}", "invalid env"),
    (f"container create failed: executable file `train -k {SECRET}` not found in $PATH", "`train "),
    (f"container create failed: putenv `KEY={SECRET}`: Invalid argument", "Invalid argument"),
    (f'CreateProcess: failure in a Windows system call extra info: {{"CommandLine":"{SECRET}"}}',
     "Windows system call"),
    (f"mount failed: exit status 32\nMounting arguments: -t cifs -o user=u,password={SECRET},ro",
     "-t cifs"),
    (f"failed to exec 'git clone -- https://u:{SECRET}@example.com/r'", "example.com/r"),
]  # fmt: skip


@pytest.mark.parametrize(("message", "rest"), MESSAGES)
def test_the_value_goes_and_the_error_stays(message, rest):
    kept = without_commands(message)
    assert SECRET not in kept
    assert rest in kept
    assert without_commands(kept) == kept


@pytest.mark.parametrize(
    "message",
    [
        f'{RUNC}exec: "/no/such": stat /no/such: no such file or directory: unknown',
        f'{RUNC}exec: "python": executable file not found in $PATH: unknown',
        "executable file `python` not found in $PATH: No such file or directory",
        "exec /app/run: exec format error",
        'Liveness probe failed: Get "http://10.0.0.1:8080/healthz": context deadline exceeded',
        "Liveness probe failed: command timed out",
        'Error: secret "db" not found',
    ],
)
def test_a_message_that_quotes_no_value_is_unchanged(message):
    assert without_commands(message) == message


def test_no_place_in_a_status_or_an_event_keeps_one(tmp_path):
    story = Story()
    for number, (message, _) in enumerate(MESSAGES):
        story.event("Failed", number, message, kind="Warning").event("Note", number, message)
        story.status(number, waiting(f"Error{number}", message), message=message)
    hook = f"PostStartHookError: command 'login {SECRET}' exited with 1: "
    story.status(40, waiting(hook, "PostStart Hook Failed"))  # as before Kubernetes 1.15
    story.status(50, terminated(128, 50, "StartError", message=MESSAGES[14][0]), phase="Failed")
    expected = {"cause": "start-error", "verdict_has": ["train"], "archive_lacks": [SECRET]}
    archive = story.imported(tmp_path)
    check_archive(archive, story.target | expected)
    stored = "".join(path.read_text() for path in archive.glob("ml/*.events.jsonl"))
    assert '"reason":"PostStartHookError"' in stored


def test_a_programs_own_termination_message_is_kept(tmp_path):
    said = "command 'make' exited with 2"
    story = Story().status(1, running()).status(9, terminated(1, 9, message=said), phase="Failed")
    check_archive(story.imported(tmp_path), story.target | {"verdict_has": [said]})


def test_the_api_servers_rule_for_a_variables_name_hides_no_later_error():
    rule = "a valid environment variable name must consist only of characters other than '='"
    message = f'[{rule}, spec.containers[0].volumeMounts[0].name: Not found: "data"]'
    assert without_commands(message) == message
