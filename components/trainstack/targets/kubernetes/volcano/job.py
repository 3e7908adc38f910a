"""A Volcano Job. Every default is written out: without the webhook there would be no gang, and with it a later diff."""

from trainstack.targets.kubernetes.names import CONTAINER, Object
from trainstack.targets.kubernetes.objects import BACKGROUND, Generation, from_annotation
from trainstack_trainer.node.limits import FINAL_EXIT_CODE

BATCH = "batch.volcano.sh/v1alpha1"
_PORT = "29500"
_DEADLINE_MARGIN_SECONDS = 120


def job_objects(generation: Generation) -> list[Object]:
    """One task with the `svc` plugin, and the variables that Trainer would set, so that both targets launch alike."""
    request, name = generation.request, generation.name
    nodes, gang, attempts = request["manifest"]["nodes"], request["volcano"], request["retries"] + 1
    template = generation.pod_template(
        [
            from_annotation("PET_NODE_RANK", "volcano.sh/task-index"),
            {"name": "PET_MASTER_ADDR", "value": f"{name}-{CONTAINER}-0.{name}"},
            {"name": "PET_MASTER_PORT", "value": _PORT},
            from_annotation("TRAINSTACK_RESTART", "volcano.sh/job-retry-count"),
        ]
    )
    pod = template["spec"]
    if pod.get("hostNetwork"):
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    if request["time_limit"]:  # The launcher keeps the limit. This is for one that hangs.
        pod["activeDeadlineSeconds"] = request["time_limit"] + _DEADLINE_MARGIN_SECONDS
    # A restart deletes the failed pod, even when no try is left. So the launcher marks the last failure by its exit
    # code, and that ends the job in the one way that keeps the pod and its last lines.
    policies = [
        {"exitCode": FINAL_EXIT_CODE, "action": "TerminateJob"},
        {"event": "PodFailed", "action": "RestartJob" if request["retries"] else "TerminateJob"},
        {"event": "PodEvicted", "action": "RestartJob"},
    ]
    optional = {"priorityClassName": pod.get("priorityClassName"), "networkTopology": gang["topology"]}
    spec = {
        "schedulerName": "volcano",
        "queue": gang["queue"],
        "minAvailable": nodes,
        "maxRetry": attempts,
        "plugins": {"svc": ["--publish-not-ready-addresses=true"]},
        "policies": policies,
        **{key: value for key, value in optional.items() if value},
        "tasks": [
            {"name": CONTAINER, "replicas": nodes, "minAvailable": nodes, "maxRetry": attempts, "template": template}
        ],
    }
    described = generation.metadata(annotations=BACKGROUND)
    return [generation.config_map(), {"apiVersion": BATCH, "kind": "Job", "metadata": described, "spec": spec}]
