"""The `stuck` and `outcome` records of jobs whose controllers report in their own ways."""

from afterpod.runtime import times
from support.notified import run_live
from support.owners import Owner
from support.product import records
from support.scenes import owner

QUOTA = 'pods "a" is forbidden: exceeded quota: gpus'


def test_each_controllers_refusal_and_a_lingering_sidecar_are_stuck(scene):
    scene.start = times.shifted(times.now(), -600)

    async def script(live):
        ray = Owner(scene, "RayJob", "ray.io/v1", "tune")
        ray.status(1, jobDeploymentStatus="Initializing", rayClusterName="tune-h5x8q")
        for reference, reason in (
            (owner("RayCluster", "tune-h5x8q", "ray.io/v1"), "FailedToCreateHeadPod"),
            (
                Owner(scene, "TrainJob", "trainer.kubeflow.org/v1alpha1", "distil").reference,
                "TrainJobResourcesCreationFailed",
            ),
            (
                Owner(scene, "JobSet", "jobset.x-k8s.io/v1alpha2", "sim").reference,
                "JobCreationFailed",
            ),
            (Owner(scene, "MPIJob", "kubeflow.org/v2beta1", "ring").reference, "MPIJobFailed"),
        ):
            scene.event(reference, reason, f"worker pod created failed: {QUOTA}", 2, "Warning")
        task = Owner(scene, "TaskRun", "tekton.dev/v1", "lint")
        task.condition(2, "Succeeded", "ExceededResourceQuota", QUOTA, "Unknown")
        meshed = scene.job("meshed").pod("meshed-a", containers=["main", "istio-proxy"]).start()
        meshed.exit(0, is_final=False, only="main")
        await live.until(lambda: len(live.records("stuck")) == 6)

    run_live(scene, script, stuck_after=0.05)
    refused = "rayjob/tune", "jobset/distil", "jobset/sim", "mpijob/ring", "taskrun/lint"
    assert {r["workload"]: r["trouble"] for r in records(scene.root, kind="stuck")} == {
        **dict.fromkeys(refused, "never-created"),
        "job/meshed": "config-error",
    }
    assert records(scene.root, kind="outcome") == []


def test_a_policys_timer_leaves_the_outcome_to_the_real_failure(scene):
    async def script(live):
        job = Owner(scene, "Job", "batch.volcano.sh/v1alpha1").status(0, state={"phase": "Pending"})
        pod = job.pod("train-w-0")
        job.event(1, "ExecuteAction", "Execute action AbortJob after 10m0s")
        await live.push()
        await live.caught_up()
        pod.prints("KeyError: 'label'").exit(1).seal(1)
        job.status(11, state={"phase": "Failed"})
        await live.until(lambda: live.records("outcome", workload="vcjob/train"))

    run_live(scene, script)
    [outcome] = records(scene.root, kind="outcome", workload="vcjob/train")
    assert outcome["cause"] == "error"
