"""What the job controller makes for a Job: its PodGroup, its pods, and the objects of its plugins."""

import copy
from collections import Counter

from .api import GROUPS, identity, omit_empty, owned
from .resources import quantities, quota_usage

GROUP_NAME = "scheduling.k8s.io/group-name"
TASK = "volcano.sh/task-spec"
VERSION = "volcano.sh/job-version"


def group_name(job):
    return f"{job['metadata']['name']}-{job['metadata']['uid']}"


def job_of(pod):
    """The reference to the Job that owns a pod, if one does."""
    return next(
        (each for each in pod["metadata"].get("ownerReferences", []) if each["apiVersion"] == GROUPS["Job"]), None
    )


def pod_name(job, task, index):
    return f"{job['metadata']['name']}-{task['name']}-{index}"


def members(job):
    return [(task, index) for task in job["spec"]["tasks"] for index in range(task.get("replicas", 0))]


def minimum(task):
    return task.get("minAvailable", task.get("replicas", 0))


def _min_resources(spec, priorities):
    """Models `calcPGMinResources` in pkg/controllers/job/job_controller_actions.go."""
    size = spec.get("minAvailable", 0)
    tasks = sorted(
        spec["tasks"], key=lambda task: -priorities.get(task["template"]["spec"].get("priorityClassName"), 0)
    )
    pods = [(task, index) for task in tasks for index in range(task.get("replicas", 0))]
    if size >= sum(map(minimum, tasks)):  # Then each task's own minimum comes first.
        pods.sort(key=lambda pod: pod[1] >= minimum(pod[0]))
    return quantities(sum((quota_usage(task["template"]["spec"]) for task, _ in pods[:size]), Counter()))


def pod_group(job, priorities):
    """Models `createOrUpdatePodGroup` in pkg/controllers/job/job_controller_actions.go."""
    spec = job["spec"]
    fields = {
        "minMember": spec.get("minAvailable"),
        "minTaskMember": {task["name"]: minimum(task) for task in spec["tasks"]},
        "minResources": _min_resources(spec, priorities),
        **{key: spec.get(key) for key in ("queue", "priorityClassName", "networkTopology")},
    }
    group = owned(job, "PodGroup", group_name(job), spec=omit_empty(fields))
    group["metadata"] |= {key: job["metadata"].get(key, {}) for key in ("labels", "annotations")}
    return group


def _flags(job, plugin):
    """As Go's flag package reads them: `--name=value`, or `--name` for true."""
    parts = (word.lstrip("-").partition("=") for word in job["spec"]["plugins"][plugin])
    return {name: value if equals else "true" for name, equals, value in parts}


def _is_on(flags, name):
    return flags.get(name) in ("1", "t", "T", "true", "TRUE", "True")


def _selector(job):
    namespace, name = identity(job)
    return {"volcano.sh/job-name": name, "volcano.sh/job-namespace": namespace}


def _host(job, task, index):
    spec = task["template"]["spec"]
    return f"{spec.get('hostname') or pod_name(job, task, index)}.{spec.get('subdomain') or job['metadata']['name']}"


def _hosts(job):
    """Models `GenerateHosts` in pkg/controllers/job/plugins/svc/svc.go."""
    data = {}
    for task in job["spec"]["tasks"]:
        key = task["name"].replace("-", "_")
        hosts = list(dict.fromkeys(_host(job, task, index) for index in range(task.get("replicas", 0))))
        data[f"{key}.host"] = "\n".join(hosts)
        data[f"VC_{key.upper()}_HOSTS"] = ",".join(hosts)
        data[f"VC_{key.upper()}_NUM"] = str(len(hosts))
    return data


def plugin_objects(job):
    """Models `OnJobAdd` in pkg/controllers/job/plugins/svc/svc.go."""
    if "svc" not in job["spec"].get("plugins", {}):
        return
    name, flags, selector = job["metadata"]["name"], _flags(job, "svc"), _selector(job)
    yield owned(job, "ConfigMap", f"{name}-svc", data=_hosts(job))
    publish = _is_on(flags, "publish-not-ready-addresses")
    service = {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": publish}
    yield owned(job, "Service", name, spec=service)
    if not _is_on(flags, "disable-network-policy"):
        own = {"podSelector": {"matchLabels": selector}}
        yield owned(job, "NetworkPolicy", name, spec=own | {"ingress": [{"from": [own]}], "policyTypes": ["Ingress"]})


def _append(spec, key, items):
    for container in spec["containers"] + spec.get("initContainers", []):
        container.setdefault(key, []).extend(items)


def _env(job, task, index, spec):
    """Models `OnPodCreate` in pkg/controllers/job/plugins/env/env.go."""
    _append(spec, "env", [{"name": name, "value": str(index)} for name in ("VK_TASK_INDEX", "VC_TASK_INDEX")])


def _svc(job, task, index, spec):
    """Models `OnPodCreate` in pkg/controllers/job/plugins/svc/svc.go."""
    name = f"{job['metadata']['name']}-svc"
    spec["hostname"] = spec.get("hostname") or pod_name(job, task, index)
    spec["subdomain"] = spec.get("subdomain") or job["metadata"]["name"]
    spec.setdefault("volumes", []).append({"name": name, "configMap": {"name": name}})
    _append(spec, "volumeMounts", [{"name": name, "mountPath": "/etc/volcano"}])
    keys = [key for key in _hosts(job) if key.startswith("VC_")]
    _append(spec, "env", [{"name": key, "valueFrom": {"configMapKeyRef": {"name": name, "key": key}}} for key in keys])


def _pytorch(job, task, index, spec):
    """Models the variables of `OnPodCreate` in pkg/controllers/job/plugins/distributed-framework/pytorch/pytorch.go."""
    flags = {"master": "master", "worker": "worker", "port": "23456"} | _flags(job, "pytorch")
    master = next((each for each in job["spec"]["tasks"] if each["name"] == flags["master"]), None)
    if not master:
        return
    ranks = {flags["master"]: 0, flags["worker"]: index + 1}
    variables = {
        "MASTER_ADDR": _host(job, master, 0),
        "MASTER_PORT": flags["port"],
        "WORLD_SIZE": sum(each["name"] in ranks for each, _ in members(job)),
    } | ({"RANK": ranks[task["name"]]} if task["name"] in ranks else {})
    for container in spec["containers"]:
        container.setdefault("env", []).extend({"name": key, "value": str(value)} for key, value in variables.items())


def pod(job, task, index):
    """Models `createJobPod` in pkg/controllers/job/job_controller_util.go."""
    template, status = copy.deepcopy(task["template"]), job["status"]
    spec, metadata = template["spec"], template.get("metadata", {})
    for key in ("schedulerName", "priorityClassName"):
        if not spec.get(key) and job["spec"].get(key):
            spec[key] = job["spec"][key]
    for name, plugin in {"env": _env, "svc": _svc, "pytorch": _pytorch}.items():
        if name in job["spec"].get("plugins", {}):
            plugin(job, task, index, spec)
    both = {
        "volcano.sh/job-name": job["metadata"]["name"],
        "volcano.sh/queue-name": job["spec"]["queue"],
        "volcano.sh/task-index": str(index),
        TASK: task["name"],
    }
    annotations = {
        GROUP_NAME: group_name(job),
        VERSION: str(status.get("version", 0)),
        "volcano.sh/job-retry-count": str(status.get("retryCount", 0)),
        "volcano.sh/template-uid": f"{job['metadata']['name']}-{task['name']}",
    }
    made = owned(job, "Pod", pod_name(job, task, index), spec=spec)
    made["metadata"]["labels"] = metadata.get("labels", {}) | both | _selector(job)
    made["metadata"]["annotations"] = metadata.get("annotations", {}) | both | annotations
    return made
