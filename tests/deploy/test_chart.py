"""The chart as Helm renders it. test_install.py runs it."""

import os
import re
from pathlib import Path

import pytest
import yaml

from afterpod import __version__
from afterpod.history.systems import OWNER_KINDS
from afterpod.pipeline import RunSettings
from support import REPO, fluent
from support.deploy import CHART, program, rendered, run, settings_from, template
from support.product import Daemon, eventually, free_port

VARIANTS = {
    "default": {},
    "host-path": {"storage": {"type": "hostPath", "node": "a.b"}},
    "fluent-bit": {"logs": "fluent-bit"},
    "own-fluent": {"logs": "forward", "emit": {"to": "fluentd:24224", "kinds": "end,exit"}},
    "keyed-fluent": {"emit": {"to": "fluentd:24224", "sharedKeySecret": "theirs"}},
    "one-namespace": {"logs": "api", "namespaces": ["team"], "selector": "a in (b,c)"},
    "notify": {"notify": {"existingSecret": "hooks", "logText": False, "stuckAfter": 0}},
    "per-node": {"shape": "per-node", "clusterName": "east", "maxAge": 0},
    "shared": {"shape": "per-node", "storage": {"shared": True, "chown": True}},
    "page": {"ingress": {"host": "a.example"}, "metrics": {"tokenSecret": "scraper"}},
    "docker": {"nodes": {"dockerFolder": "/var/lib/docker"}},
    "docker-held": {"nodes": {"dockerFolder": "/data/docker", "holdDockerFiles": True}},
}
OWNER_RESOURCES = {f"{row.kind.lower()}s" for row in OWNER_KINDS}


@pytest.fixture(scope="module", params=VARIANTS)
def objects(request):
    return rendered(VARIANTS[request.param])


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def named(objects, kind, name):
    return next(each for each in of_kind(objects, kind) if each["metadata"]["name"] == name)


def workloads(objects):
    return [each["spec"]["template"] for each in of_kind(objects, "Deployment", "DaemonSet")]


def test_roles_only_read_and_review_except_for_afterpods_own_objects(objects):
    own = {"afterpod-key", "afterpod-api-tls", "v1.archive.afterpod", "afterpod"}
    own |= {"afterpod.afterpod-apiservice"}
    rules = [rule for role in of_kind(objects, "Role", "ClusterRole") for rule in role["rules"]]
    assert rules
    for rule in rules:
        [group] = rule["apiGroups"]
        granted = {f"{group}/{resource}" for resource in rule["resources"]}
        if "resourceNames" in rule:
            assert rule["resourceNames"]
            assert set(rule["resourceNames"]) <= own
        elif not all(name.endswith("reviews") for name in granted):
            assert set(rule["verbs"]) <= {"get", "list", "watch"}
            readable = {"/pods", "/pods/log", "/events", "/namespaces", "batch/jobs"}
            assert group == "archive.afterpod" or granted <= readable | OWNER_RESOURCES


def rules_of(objects, account):
    """Those of the chart's own roles that are bound to it."""
    roles = {each["metadata"]["name"]: each for each in of_kind(objects, "Role", "ClusterRole")}
    return [
        rule
        for binding in of_kind(objects, "RoleBinding", "ClusterRoleBinding")
        if binding["subjects"][0]["name"] == account
        for rule in roles.get(binding["roleRef"]["name"], {}).get("rules", ())
    ]


@pytest.mark.parametrize("logs", ["node-reader", "fluent-bit"])
@pytest.mark.parametrize("serve", [{}, {"enabled": True, "apiService": {"enabled": True}}])
@pytest.mark.parametrize(
    ("account", "has_front"),
    [
        ({}, True),
        ({"create": False, "name": "ours"}, False),
        ({"create": False, "name": "ours", "nodeName": "ours"}, False),
        ({"create": False, "name": "ours", "nodeName": "nodes"}, True),
    ],
)
def test_a_node_has_no_right_to_any_secret_or_api_service(logs, serve, account, has_front):
    objects = rendered({"logs": logs, "serve": serve, "serviceAccount": account})
    pod = of_kind(objects, "DaemonSet")[0]["spec"]["template"]["spec"]
    rules = rules_of(objects, pod["serviceAccountName"])
    assert not {"secrets", "apiservices"} & {name for rule in rules for name in rule["resources"]}
    assert "tls" not in str(pod)
    assert len(of_kind(objects, "Deployment")) == 1 + has_front
    # Someone makes the key, and an APIService that Helm registers can check its callers.
    assert bool(of_kind(objects, "Secret")) != has_front
    assert bool(of_kind(objects, "APIService")) == bool(serve and not has_front)
    for needed in ("tokenreviews", "extension-apiserver-authentication-reader"):
        assert (needed in str(objects)) == bool(serve or has_front)


def test_a_front_cannot_get_the_nodes_key():
    rules = rules_of(rendered({}), "afterpod-front")
    (rule,) = (each for each in rules if "secrets" in each["resources"])
    assert rule["resourceNames"] == ["afterpod-api-tls"]


@pytest.mark.parametrize("variant", ["default", "fluent-bit", "page"])
def test_two_renders_are_equal(variant):
    assert template(VARIANTS[variant]).stdout == template(VARIANTS[variant]).stdout


def test_it_renders_without_the_values_that_reuse_values_leaves_out():
    added = {"ingress": None, "serve": {"front": None}, "metrics": {"tokenSecret": None}}
    added["serviceAccount"] = {"nodeName": None}
    assert rendered(added) == rendered({})


def test_the_archiver_may_watch_every_known_owner_unless_told_otherwise():
    def granted(values):
        rules = named(rendered(values), "ClusterRole", "afterpod.afterpod")["rules"]
        return {f"{rule['apiGroups'][0]}/{name}" for rule in rules for name in rule["resources"]}

    basic = {"/pods", "/events", "batch/jobs"}
    assert granted({}) == basic | OWNER_RESOURCES
    assert granted({"owners": None}) == basic
    changed = granted({"owners": {"ray.io": None, "example.com": ["sweeps"]}})
    assert changed ^ granted({}) == {"ray.io/rayjobs", "example.com/sweeps"}


def test_every_container_is_confined_probed_and_has_requests(objects):
    for pod in workloads(objects):
        spec, component = pod["spec"], pod["metadata"]["labels"]["app.kubernetes.io/component"]
        is_on_nodes = component not in ("archiver", "front")
        assert (spec["securityContext"]["runAsUser"] == 0) == is_on_nodes
        if is_on_nodes:
            assert spec["tolerations"] == [{"operator": "Exists"}]
            assert spec["priorityClassName"] == "system-node-critical"
        assert {"livenessProbe", "readinessProbe"} <= spec["containers"][0].keys()
        keys = [each for each in spec.get("initContainers", ()) if each["name"] == "keys"]
        for container in spec["containers"] + keys:
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
            assert container["resources"]["requests"].keys() == {"cpu", "memory"}


def test_afterpod_takes_the_settings_and_every_path_in_them_is_mounted(objects, tmp_path):
    taken = []
    pods = [pod["spec"] for pod in workloads(objects)]
    pods = [pod for pod in pods if "run" in pod["containers"][0].get("args", ())]
    for pod in pods:
        container = pod["containers"][0]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        config = named(objects, "ConfigMap", volumes["settings"]["configMap"]["name"])
        path = tmp_path / "run.yaml"
        path.write_text(config["data"]["run.yaml"])
        flags = container["args"][1:]
        here = [f"--config={path}" if flag.startswith("--config=") else flag for flag in flags]
        taken.append(settings_from(RunSettings, here))

        mounts = [m["mountPath"] for m in container["volumeMounts"] if m["name"] in volumes]
        for wanted in re.findall(r"(?:: |=)(/\S+)", " ".join([path.read_text(), *flags])):
            assert any(Path(wanted).is_relative_to(mount) for mount in mounts), wanted
    assert len(taken) == len(pods) > 0
    senders = [each for each in taken if each.node_logs.node_logs and each.emit.emit_to]
    assert all(each.emit.emit_tls_from_key for each in senders)


def test_a_release_for_one_namespace_needs_nothing_outside_it():
    objects = rendered(VARIANTS["one-namespace"], namespace="team")
    assert {each["metadata"].get("namespace") for each in objects} == {"team"}
    assert "hostPath" not in str(objects)
    assert "initContainers" not in str(objects)


@pytest.mark.parametrize("logs", ["node-reader", "fluent-bit"])
def test_the_pod_on_each_node_gets_dockers_logs_and_the_extra_volumes(logs):
    volume, mount = {"name": "more", "emptyDir": {}}, {"name": "more", "mountPath": "/more"}
    nodes = {"dockerFolder": "/d", "volumes": [volume], "volumeMounts": [mount]}
    nodes |= {"env": [{"name": "A", "value": "b"}], "seLinuxOptions": {"type": "super_t"}}
    objects = rendered({"logs": logs, "nodes": nodes})
    pod = of_kind(objects, "DaemonSet")[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    docker = {"name": "docker", "hostPath": {"path": "/d/containers", "type": "Directory"}}
    assert all(each in pod["volumes"] for each in (volume, docker))
    docker = {"name": "docker", "mountPath": "/d/containers", "readOnly": True}
    assert all(each in container["volumeMounts"] for each in (mount, docker))
    assert nodes["env"][0] in container["env"]
    assert pod["securityContext"]["seLinuxOptions"] == {"type": "super_t"}
    assert named(objects, "ServiceAccount", pod["serviceAccountName"])


def test_an_existing_account_and_a_digest_are_used_everywhere():
    image = {"repository": "a", "tag": "1", "digest": "sha256:" + "0" * 64}
    objects = rendered({"image": image, "serviceAccount": {"create": False, "name": "ours"}})
    assert not of_kind(objects, "ServiceAccount")
    pods = [pod["spec"] for pod in workloads(objects)]
    assert [pod["serviceAccountName"] for pod in pods] == ["ours"] * 2
    assert {pod["containers"][0]["image"] for pod in pods} == {f"a:1@{image['digest']}"}
    bindings = of_kind(objects, "ClusterRoleBinding")
    assert {binding["subjects"][0]["name"] for binding in bindings} == {"ours"}


@pytest.mark.parametrize(
    ("variant", "constrained"),
    [
        ("default", {"afterpod-node"}),
        ("fluent-bit", {"afterpod-node"}),
        ("host-path", {"afterpod-node", "afterpod"}),
        ("one-namespace", set()),
    ],
)
def test_on_openshift_only_pods_with_host_folders_get_constraints(variant, constrained):
    objects = rendered(VARIANTS[variant] | {"openshift": True})
    users = [u for each in of_kind(objects, "SecurityContextConstraints") for u in each["users"]]
    assert set(users) == {f"system:serviceaccount:afterpod:{name}" for name in constrained}
    for pod in (each["spec"] for each in workloads(objects)):
        if pod["serviceAccountName"] in constrained:
            assert pod["securityContext"]["seLinuxOptions"] == {"type": "spc_t"}
        else:  # what the default constraints, restricted-v2, allow
            assert not {"runAsUser", "fsGroup", "seLinuxOptions"} & pod["securityContext"].keys()
            assert "hostPath" not in str(pod)


def test_the_collector_values_have_every_setting_of_the_shipped_stanza():
    ours = yaml.safe_load(fluent.shipped("fluent-bit/helm-collector-values.yaml"))["config"]
    stanza = yaml.safe_load(fluent.shipped("fluent-bit/output.yaml"))

    def settings(config):
        return (
            config["service"] | config["pipeline"]["inputs"][0] | config["pipeline"]["outputs"][0]
        )

    differing = {key for key, value in settings(stanza).items() if settings(ours).get(key) != value}
    assert differing == {"storage.path", "db", "host", "port"}


def test_a_node_reader_is_never_stopped_before_its_successor_is_ready():
    daemons = named(rendered({}), "DaemonSet", "afterpod-node")["spec"]
    assert daemons["updateStrategy"]["rollingUpdate"] == {"maxSurge": "10%", "maxUnavailable": 0}
    assert "hostPort" not in str(daemons)


@pytest.mark.parametrize("nodes", [{}, {"hostPID": True}])
def test_the_hosts_processes_are_seen_only_on_request(nodes):
    pod = named(rendered({"nodes": nodes}), "DaemonSet", "afterpod-node")["spec"]["template"]
    assert pod["spec"].get("hostPID") == nodes.get("hostPID")


def test_only_the_cluster_writer_may_watch_events_in_the_per_node_shape():
    objects = rendered(VARIANTS["per-node"])
    (rule,) = named(objects, "ClusterRole", "afterpod.afterpod-node")["rules"]
    assert rule["resources"] == ["pods"]
    assert "/etc/afterpod-key" not in str(objects)


@pytest.mark.parametrize(
    ("values", "peers"),
    [
        ({}, 1),
        ({"logs": "forward"}, 0),
        ({"logs": "forward", "networkPolicy": {"senders": [{"namespaceSelector": {}}]}}, 2),
    ],
)
def test_the_network_policy_lets_the_senders_in(values, peers):
    (policy,) = of_kind(rendered(values), "NetworkPolicy")
    *_, forward = policy["spec"]["ingress"]
    assert forward["ports"] == [{"port": 24224}]
    assert len(forward.get("from", [])) == peers


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"shape": "pernode"}, "shape"),
        ({"archiver": {"maxsize": "1Gi"}}, "maxsize"),
        ({"maxAge": 30}, "maxAge"),
        ({"maxAge": "6m"}, "maxAge"),
        ({"ingress": {"host": "https://a.example"}}, "host"),
        ({"ingress": {"host": "a.example"}, "namespaces": ["a"]}, "needs serve.enabled"),
        (
            {"ingress": {"host": "a.example"}, "serviceAccount": {"create": False, "name": "a"}},
            "serviceAccount.nodeName",
        ),
        ({"user": 0}, "user"),
        ({"image": {"repository": "a", "digest": "latest"}}, "digest"),
        ({"serviceAccount": {"create": False}}, "needs serviceAccount.name"),
        ({"nodes": {"holdDockerFiles": True}}, "needs nodes.dockerFolder"),
        ({"storage": {"type": "hostPath"}}, "needs storage.node"),
        ({"storage": {"shared": True}}, "needs shape=per-node"),
        ({"shape": "per-node", "logs": "fluent-bit"}, "needs logs=node-reader"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    done = template(values, check=False)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_the_operator_gets_the_alert_rules():
    metrics = {"prometheusRule": True, "podMonitor": True, "labels": {"release": "prometheus"}}
    objects = rendered({"metrics": metrics})
    rule, monitor = (named(objects, kind, "afterpod") for kind in ("PrometheusRule", "PodMonitor"))
    assert rule["spec"] == yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
    assert monitor["metadata"]["labels"]["release"] == "prometheus"


def test_the_plain_manifest_is_what_the_chart_gives_and_holds_no_storage(tmp_path):
    path = os.pathsep.join([str(Path(program("helm")).parent), os.environ["PATH"]])
    run(REPO / "conf" / "render-manifest", tmp_path, env={**os.environ, "PATH": path})
    storage, rest = (REPO / "conf" / name for name in ("afterpod-storage.yaml", "afterpod.yaml"))
    for shipped in (storage, rest):
        fresh = (tmp_path / shipped.name).read_text()
        objects = list(yaml.safe_load_all(shipped.read_text()))
        assert objects == list(yaml.safe_load_all(fresh)), "run conf/render-manifest"
        keeping = of_kind(objects, "Namespace", "PersistentVolumeClaim")
        assert len(keeping) == (2 if shipped is storage else 0)


def test_every_page_and_file_names_this_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
    files = [REPO / "README.md", REPO / "conf/afterpod.yaml", *REPO.glob("docker/Dockerfile*")]
    text = "".join(path.read_text() for path in [*files, *REPO.glob("docs/*.md")])
    assert set(re.findall(r"afterpod:(\d+\.\d+\.\d+)", text)) == {__version__}


def fluent_bit_config(values):
    objects = rendered({"logs": "fluent-bit", **values})
    return named(objects, "ConfigMap", "afterpod-fluent-bit")["data"]["fluent-bit.conf"]


def test_the_charts_fluent_bit_has_every_setting_of_the_shipped_stanza():
    def settings(text):
        return dict(re.findall(r"^    (\w\S*) +(.*)", text, re.MULTILINE))

    ours, stanza = (
        settings(fluent_bit_config({})),
        settings(fluent.shipped("fluent-bit/output.conf")),
    )
    assert {key for key in stanza if ours[key] != stanza[key]} == {"storage.path", "DB", "Host"}


@fluent.needs("fluent-bit")
def test_the_charts_fluent_bit_gets_in_with_the_key_and_keeps_to_its_namespaces(tmp_path):
    port = free_port()
    for namespace in ("team", "team2"):
        log = tmp_path / f"pods/{namespace}_train_3e04614f-3b8f-4df2-9687-7b123dc3001a/main/0.log"
        log.parent.mkdir(parents=True)
        log.write_text("2026-01-01T00:00:00.000000001Z stdout F hello\n")
    values = {
        "namespaces": ["other", "team"],
        "archiver": {"host": "127.0.0.1", "port": port},
        "nodes": {"logFolder": str(tmp_path)},
        "metrics": {"port": free_port()},
    }
    flags = ["--no-cluster", "--listen", f"127.0.0.1:{port}"]
    sender_env = {"SHARED_KEY": "key", "NODE": "node-1"}
    with (
        Daemon(tmp_path / "archive", *flags, env={"AFTERPOD_SHARED_KEY": "key"}) as archiver,
        fluent.Fluent("fluent-bit", fluent_bit_config(values), tmp_path, env=sender_env),
    ):
        eventually(lambda: archiver.records(kind="log"))
    assert [(r["namespace"], r["message"]) for r in archiver.records()] == [("team", "hello")]


def test_only_the_archiver_gets_the_secret_with_the_notification_urls():
    objects = rendered(VARIANTS["notify"])
    [holder] = [each for each in objects if "hooks" in yaml.safe_dump(each)]
    spec = holder["spec"]["template"]["spec"]
    [mount] = [m for m in spec["containers"][0]["volumeMounts"] if m["name"] == "notify"]
    config = named(objects, "ConfigMap", holder["metadata"]["name"])["data"]["run.yaml"]
    settings = yaml.safe_load(config)
    assert settings["notify-file"] == f"{mount['mountPath']}/urls"
    assert (settings["notify-no-logs"], settings["notify-on"]) == (True, "failed,stuck")
