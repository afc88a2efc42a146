"""LeaderWorkerSet and KServe, which serve models and so have no ending.

https://github.com/kubernetes-sigs/lws/blob/060ab4da17eea1f0865fcbd3236bb1075e2cea32/pkg/controllers/pod_controller.go
https://github.com/kserve/kserve/blob/aaac4e294dae2c7b1aa1886447793f3aa1c30912/pkg/constants/constants.go
"""

from afterpod.history.systems.definitions import OwnerKind, System, named_by_owner

SERVING = System(
    kinds=["leaderworkerset", "inferenceservice"],
    aliases={"lws": "leaderworkerset", "isvc": "inferenceservice"},
    workloads=[
        {  # its leader and its workers are in different StatefulSets
            "kind": "leaderworkerset",
            "name": "label:leaderworkerset.sigs.k8s.io/name",
            "role": "label:leaderworkerset.sigs.k8s.io/group-index",
            "index": "label:leaderworkerset.sigs.k8s.io/worker-index",
        },
        named_by_owner("leaderworkerset", "LeaderWorkerSet"),
        {
            "kind": "inferenceservice",
            "name": "label:serving.kserve.io/inferenceservice",
            "role": "label:component",
        },
        named_by_owner("inferenceservice", "InferenceService"),
    ],
    owners=[OwnerKind(kind="leaderworkerset.x-k8s.io/LeaderWorkerSet")],
    events={r"LeaderWorkerSet RecreateGroup\w*:": "restarting"},
    has_groups=True,
    helpers="agent",
    is_service=True,
)
