"""What is kept of a pod that opts in with afterpod/keep-spec."""

import json

import msgspec
import pytest

from afterpod.history.objects import JobObject, PodObject
from afterpod.history.pod_history import History, Policy

KEEP = {"afterpod/keep-spec": "true"}
JOB = {"kind": "Job", "name": "train", "uid": "j", "apiVersion": "batch/v1", "controller": True}


def specs(history, annotations=None, metadata=None, spec=None, **container):
    names = {"name": "train-x", "namespace": "ml", "uid": "u", "annotations": annotations or {}}
    pod = {
        "metadata": names | {"ownerReferences": [JOB]} | (metadata or {}),
        "spec": {"containers": [{"name": "main", **container}], **(spec or {})},
    }
    seen = msgspec.convert(pod, PodObject)
    seen.source = msgspec.Raw(json.dumps(pod))
    return [record for record in history.observe(seen, 0) if record.kind == "spec"]


def test_only_a_pod_that_opts_in_is_kept_and_only_once():
    history = History(Policy())
    assert specs(history) == []
    metadata = {"name": "train", "namespace": "ml", "uid": "j", "annotations": KEEP}
    history.observe(msgspec.convert({"metadata": metadata}, JobObject), 0)  # after its pod
    assert specs(history, {"afterpod/keep-spec": "false"}) == []
    assert len(specs(history)) == 1
    assert specs(history, KEEP) == []


@pytest.mark.parametrize(
    "container",
    [
        *(
            {"env": [{"name": name, "value": "my hunter2"}]}
            for name in ("PGPASSWORD", "HF_TOKEN", "OPENAI_KEY", "apiKey", "DB_PASSWORD_2")
        ),
        {"env": [{"name": "DB", "value": "postgres://ann:hunter2@db/x"}]},
        {"env": [{"name": "X", "value": "ghp_hunter2" + "a" * 30}]},
        {"args": ["--password", "my hunter2"]},
        {"args": ["--password", "hunter2=x"]},
        {"args": ["--api-key=my hunter2"]},
        {"args": ["db.password=hunter2"]},
        {"command": ["train", "--token"], "args": ["hunter2"]},
        {"command": ["mysql", "-u", "ann", "-phunter2"]},
        {"command": ["redis-cli", "-a", "hunter2"]},
        {"command": ["curl", "-u", "ann:hunter2"]},
        {"command": ["sh", "-c", "PASSWORD=hunter2 train"]},
        {"lifecycle": {"preStop": {"exec": {"command": ["stop", "--secret", "hunter2"]}}}},
        {"probe": {"httpHeaders": [{"name": "Authorization", "value": "Basic hunter2"}]}},
        {"metadata": {"annotations": KEEP | {"example.com/password": "hunter2"}}},
    ],
    ids=str,
)
def test_a_credential_is_masked_and_its_place_is_listed(container):
    [spec] = specs(History(Policy()), KEEP, **container)
    assert b"hunter2" not in msgspec.json.encode(spec)
    assert len(spec.masked) == 1


def test_other_values_stay_as_they_are():
    names = "MAX_TOKENS", "PASSWORD_FILE", "TOKENIZERS_PARALLELISM", "EOS_TOKEN", "MONKEY"
    env = [{"name": name, "value": "/a/b"} for name in names]
    env += [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}]
    args = ["--token=$(TOKEN)", "--use-auth", "--lr", "1e-3", "--password", "$(PASSWORD)", "a=b"]
    [spec] = specs(History(Policy()), KEEP, env=env, args=args)
    assert spec.manifest["spec"]["containers"] == [{"name": "main", "env": env, "args": args}]
    assert spec.masked == []


@pytest.mark.parametrize("is_pinned", [False, True])
def test_only_a_node_that_the_user_chose_is_kept(is_pinned):
    fields = {"f:spec": {"f:nodeName" if is_pinned else "f:containers": {}}}
    metadata = {"managedFields": [{"fieldsV1": fields}]}
    [spec] = specs(History(Policy()), KEEP, metadata, {"nodeName": "gpu-7"})
    assert ("nodeName" in spec.manifest["spec"]) == is_pinned
