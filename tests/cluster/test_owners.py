"""The watch of owners on a real API server, with CRDs that come, change and go.

No controller runs here: the tests write each status themselves.
"""

import json

import pytest

from support import manifests
from support.product import AFTERPOD, afterpod, eventually, records
from support.systems import definition
from support.together import together

SECRET = "hunter2"


class Kind:
    """A custom resource in the test's namespace."""

    def __init__(self, cluster, namespace, api_version, kind):
        self.cluster, self.namespace = cluster, namespace
        self.api_version, self.kind = api_version, kind
        self.name = definition(api_version, kind)["metadata"]["name"]

    @property
    def path(self):
        """Used in place of its name, since kubectl caches what discovery once told it."""
        return f"/apis/{self.api_version}/namespaces/{self.namespace}/{self.kind.lower()}s"

    def define(self):
        self._establish(definition(self.api_version, self.kind))

    def _establish(self, crd):
        self.cluster.apply("default", crd)
        self.cluster.kubectl("wait", f"crd/{self.name}", "--for=condition=Established")

    def move_to(self, version):
        """Serves another version, and no longer the present one."""
        crd = definition(self.api_version, self.kind)
        [old] = crd["spec"]["versions"]
        retired = {**old, "served": False, "storage": False}
        crd["spec"]["versions"] = [retired, {**old, "name": version}]
        self.api_version = f"{crd['spec']['group']}/{version}"
        self._establish(crd)

    def undefine(self):
        self.cluster.kubectl("delete", "crd", self.name)

    def set(self, name, **status):
        owner = {"apiVersion": self.api_version, "kind": self.kind, "metadata": {"name": name}}
        owner |= {"spec": {"entrypoint": f"train --token {SECRET}"}, "status": status}

        def write():
            path, kubectl = self.path, self.cluster.kubectl
            if known := kubectl("get", "--raw", f"{path}/{name}", check=False):
                body = json.dumps({**owner, "metadata": json.loads(known)["metadata"]})
                command = "replace", "--validate=false", "--raw", f"{path}/{name}"
            else:
                body, command = json.dumps(owner), ("create", "--raw", path)
            return kubectl(*command, "-f", "-", input=body, check=False)

        eventually(write, 60, f"{self.name} to be served")


def running(cluster, archive, *options):
    # The watch's timeout is also the interval of discovery.
    own_socket = f"unix:{archive.with_name('socket')}"
    return cluster.daemon(archive, "--watch-timeout", "1s", "--listen", own_socket, *options)


def see(archive, workload, condition, count=1, **fields):
    def found():
        return len(records(archive, workload=workload, condition=condition, **fields)) >= count

    eventually(found, 90, f"{workload} to report {condition}")


def why(archive, target):
    return json.loads(afterpod("why", target, "-o", "json", "--archive", archive).stdout)


def a_crd_appears_changes_and_goes_while_afterpod_runs(cluster, namespace, folder):
    archive, kind = folder / "archive", Kind(cluster, namespace, "ray.io/v1alpha1", "RayJob")
    with running(cluster, archive, "-n", namespace):
        kind.define()
        kind.set("tune", jobDeploymentStatus="Running")
        kind.set("left", jobDeploymentStatus="Running")
        see(archive, "rayjob/left", "Running")
        kind.move_to("v1")
        kind.set("tune", jobDeploymentStatus="Failed", reason="DeadlineExceeded")
        see(archive, "rayjob/tune", "Failed")
        kind.undefine()
        see(archive, "rayjob/left", "Deleted")
        kind.define()
        kind.set("left", jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")
        see(archive, "rayjob/left", "Complete/SUCCEEDED")

    assert why(archive, "rayjob/tune")["cause"] == "deadline"
    again = why(archive, "rayjob/left")
    assert [again["cause"], again["other_runs"][0]["cause"]] == ["succeeded", "deleted"]
    assert len(records(archive, workload="rayjob/tune", condition="Running")) == 1
    files = [path for path in archive.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


def crds_appear_change_and_go_while_afterpod_is_down(cluster, namespace, folder):
    archive = folder / "archive"
    changing = Kind(cluster, namespace, "argoproj.io/v1alpha1", "Workflow")
    going = Kind(cluster, namespace, "sparkoperator.k8s.io/v1beta2", "SparkApplication")
    own = Kind(cluster, namespace, "example.com/v1", "Sweep")
    row = {"kind": "example.com/Sweep", "phase": "stage", "states": {"Done": "succeeded"}}
    options = "-n", namespace, "--owners", json.dumps(row)
    changing.define()
    going.define()
    changing.set("etl", phase="Running")
    changing.set("brief", phase="Running")
    going.set("pi", applicationState={"state": "RUNNING"})
    with running(cluster, archive, *options):
        for workload in ("workflow/etl", "workflow/brief"):
            see(archive, workload, "Running")
        see(archive, "spark/pi", "RUNNING")

    cluster.kubectl("delete", "--raw", f"{changing.path}/brief")
    changing.move_to("v1")
    changing.set("etl", phase="Failed", message="Stopped with strategy 'Terminate'")
    going.undefine()
    own.define()
    own.set("lr", stage="Done")
    with running(cluster, archive, *options):
        see(archive, "workflow/etl", "Failed")
        see(archive, "workflow/brief", "Deleted")
        see(archive, "spark/pi", "Watched", status="False")
        see(archive, "sweep/lr", "Done")

    assert "it was aborted" in why(archive, "workflow/etl")["message"]
    assert len(records(archive, workload="workflow/etl", condition="Created")) == 1
    assert "can no longer be watched" in why(archive, "sparkapplication/pi")["message"]
    assert why(archive, "sweep/lr")["cause"] == "succeeded"


def a_missing_right_gives_one_warning_and_can_be_granted_later(cluster, namespace, folder):
    archive = folder / "archive"
    kind = Kind(cluster, namespace, "trainer.kubeflow.org/v1alpha1", "TrainJob")
    kind.define()
    kind.set("llm", conditions=[{"type": "Complete", "status": "True"}])
    account = manifests.service_account("limited", namespace, manifests.WATCH_RULES, False)
    cluster.apply(namespace, *account)
    token = cluster.kubectl("create", "token", "limited", "-n", namespace).strip()
    options = "-n", namespace, "--kubeconfig", cluster.kubeconfig(token=token)
    with running(cluster, archive, *options) as daemon:
        eventually(lambda: kind.name in daemon.log, 60, "the warning")
        cluster.apply(namespace, manifests.unschedulable_pod("plain"))
        eventually(lambda: daemon.records(kind="pod"), 60, "the pod")
        report = cluster.run(*AFTERPOD, "doctor", "--archive", archive, *options, check=False)
        assert f"cannot watch {kind.name}" in report
        assert "`trainjobs` (API group trainer.kubeflow.org)" in report
        assert not daemon.records(kind="job")

        rules = [*manifests.WATCH_RULES, manifests.rule("trainjobs", group="trainer.kubeflow.org")]
        cluster.apply(namespace, *manifests.service_account("limited", namespace, rules, False))
        see(archive, "jobset/llm", "Complete")
        warnings = [line for line in daemon.log.splitlines() if "may not watch" in line]
        assert sum(kind.name in line for line in warnings) == 1

    assert why(archive, "trainjob/llm")["cause"] == "succeeded"


CASES = [
    a_crd_appears_changes_and_goes_while_afterpod_runs,
    crds_appear_change_and_go_while_afterpod_is_down,
    a_missing_right_gives_one_warning_and_can_be_granted_later,
]


@pytest.fixture(scope="module")
def outcomes(cluster, tmp_path_factory):
    with together(cluster, tmp_path_factory, CASES) as futures:
        yield futures


@pytest.mark.parametrize("case", CASES)
def test_the_watch_of_owners(case, outcomes):
    outcomes[case].result()
