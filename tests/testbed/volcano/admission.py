"""The defaults and refusals of Volcano's admission webhook."""

import copy
import re

from kubernetes.client import ApiException

from .api import explain, new
from .resources import above, amounts

PLUGINS = {"env", "svc", "ssh", "pytorch", "tensorflow", "mpi", "ray", "hcclrank"}
NEED_SVC = {"pytorch", "tensorflow", "mpi", "ray"}
EVENTS = {"*", "PodFailed", "PodEvicted", "PodPending", "TaskCompleted", "TaskFailed", "Unknown", "JobUpdated"}
PLAYED_EVENTS = {"*", "PodFailed", "PodEvicted", "TaskCompleted"}
PLAYED_ACTIONS = {"RestartJob", "AbortJob", "TerminateJob", "CompleteJob"}
ACTIONS = PLAYED_ACTIONS | {"RestartTask", "RestartPod", "RestartPartition", "ResumeJob"}
LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def events_of(policy):
    return set(filter(None, [*policy.get("events", []), policy.get("event")]))


def _stored_template(api, task):
    """The API server checks a pod template, and writes it, with the same Go code as Volcano does."""
    template = new("PodTemplate", "volcano-check", "default", template=task.get("template", {}))
    return api.create(template, ignore=(), dryRun="All")["template"]


def _without_additions(stored, sent):
    if isinstance(stored, dict) and isinstance(sent, dict):
        return {key: _without_additions(value, sent[key]) for key, value in stored.items() if key in sent}
    if isinstance(stored, list) and isinstance(sent, list):
        return list(map(_without_additions, stored, sent))
    return stored


def _reserialise(api, spec):
    """Quantities become canonical, and empty values vanish."""
    for task in spec.get("tasks", []):
        try:
            task["template"] = _without_additions(_stored_template(api, task), task.get("template", {}))
        except ApiException as error:
            if error.status not in (400, 422):  # Those are left for the validation to report.
                raise


def default_job(api, job):
    spec = copy.deepcopy(job.get("spec", {}))
    tasks = spec.get("tasks", [])
    for position, task in enumerate(tasks):
        task["name"] = task.get("name") or f"default{position}"
        task["maxRetry"] = task.get("maxRetry") or 3
        task.setdefault("minAvailable", task.get("replicas", 0))
        pod = task.get("template", {}).get("spec", {})
        if pod.get("hostNetwork") and not pod.get("dnsPolicy"):
            pod["dnsPolicy"] = "ClusterFirstWithHostNet"
    gang = sum(task["minAvailable"] for task in tasks)
    for key, value in {"queue": "default", "schedulerName": "volcano", "maxRetry": 3, "minAvailable": gang}.items():
        spec[key] = spec.get(key) or value
    if NEED_SVC & spec.get("plugins", {}).keys():
        spec["plugins"].setdefault("svc", [])
    if spec != job.get("spec"):
        _reserialise(api, spec)
    return spec


def default_queue(api, queue):
    return {"reclaimable": True, "weight": 1} | queue.get("spec", {})


def _policy_faults(policies):
    seen, codes = set(), set()
    for policy in policies:
        events, code = events_of(policy), policy.get("exitCode")
        if events and code is not None:
            yield "must not specify event and exitCode simultaneously"
        elif not events and code is None:
            yield "either event and exitCode should be specified"
        elif code == 0:
            yield "0 is not a valid error code"
        elif code in codes:
            yield f"duplicate exitCode {code}"
        yield from (f"invalid policy event {event}" for event in events - EVENTS)
        yield from (f"duplicate event {event} across different policy" for event in events & seen)
        if policy.get("action") not in ACTIONS:
            yield f"invalid policy action {policy.get('action')}"
        seen |= events
        codes |= {code} - {None}
    if "*" in seen and len(seen) > 1:
        yield "if there's * here, no other policy should be here"


def _size_faults(spec):
    tasks = spec.get("tasks", [])
    for task in tasks:
        if task.get("minAvailable", 0) > task.get("replicas", 0):
            yield f"'minAvailable' is greater than 'replicas' in task: {task.get('name')}"
    if spec.get("minAvailable", 0) > sum(task.get("replicas", 0) for task in tasks):
        yield "job 'minAvailable' should not be greater than total replicas in tasks"


def _children(queues, name):
    return [queue["metadata"]["name"] for queue in queues if queue.get("spec", {}).get("parent") == name]


def _submission_faults(api, name):
    queues = api.list("Queue")
    queue = next((queue for queue in queues if queue["metadata"]["name"] == name), None)
    if not queue:
        yield f'unable to find job queue: queue.scheduling.volcano.sh "{name}" not found'
    elif (state := queue.get("status", {}).get("state", "")) != "Open":
        yield f"can only submit job to queue with state `Open`, queue `{name}` status is `{state}`"
    elif name == "root":
        yield "can not submit job to root queue"
    elif children := _children(queues, name):
        yield f"can only submit job to leaf queue, queue `{name}` has {len(children)} child queues"


def _new_job_faults(api, job):
    spec = job["spec"]
    if not spec.get("tasks"):
        yield "No task specified in job spec"
        return
    names = [task["name"] for task in spec["tasks"]]
    for position, task in enumerate(spec["tasks"]):
        if not LABEL.fullmatch(task["name"]):
            yield f"task name {task['name']}: must be a lowercase RFC 1123 label"
        if task["name"] in names[:position]:
            yield f"duplicated task name {task['name']}"
        # Volcano takes the task's position for the index, so the name of a later pod may still be too long.
        if len(pod := f"{job['metadata']['name']}-{task['name']}-{position}") > 63:
            yield f"create pod with name {pod} validate failed: name part must be no more than 63 characters"
        yield from _policy_faults(task.get("policies", []))
        try:
            _stored_template(api, task)
        except ApiException as error:
            yield f"spec.task[{position}]: {explain(error)}"
    yield from _size_faults(spec)
    yield from _policy_faults(spec.get("policies", []))
    yield from (f"unable to find job plugin: {name}" for name in spec.get("plugins", {}).keys() - PLUGINS)
    yield from _submission_faults(api, spec["queue"])


def _frozen(spec):
    def without(fields, *keys):
        return {key: value for key, value in copy.deepcopy(fields).items() if key not in keys and value}

    tasks = [without(task, "replicas", "minAvailable") for task in spec.get("tasks", [])]
    return without(spec, "minAvailable", "priorityClassName") | {"tasks": tasks}


def job_faults(api, job, old):
    if not old:
        yield from _new_job_faults(api, job)
        return
    yield from _size_faults(job.get("spec", {}))
    after, before = _frozen(job.get("spec", {})), _frozen(old["spec"])
    if len(after["tasks"]) != len(before["tasks"]):
        yield "job updates may not add or remove tasks"
    elif after != before:
        _reserialise(api, after)
        _reserialise(api, before)
        if after != before:
            yield (
                "job updates may not change fields other than `minAvailable`, `tasks[*].replicas under spec` "
                "and `PriorityClassName`"
            )


def queue_faults(api, queue, old):
    name = (queue or old)["metadata"]["name"]
    if not queue:
        if name in ("default", "root"):
            yield f"`{name}` queue can not be deleted"
        elif children := _children(api.list("Queue"), name):
            yield f"queue {name} can not be deleted because it has {len(children)} child queues: {', '.join(children)}"
        return
    spec = queue.get("spec", {})
    guarantee = amounts(spec.get("guarantee", {}).get("resource"))
    deserved, capability = amounts(spec.get("deserved")), amounts(spec.get("capability"))
    if spec.get("weight", 1) < 1:
        yield "queue weight must be a positive integer"
    for resource in sorted(guarantee):
        if resource not in deserved or guarantee[resource] > deserved[resource]:
            yield f"deserved[{resource}] must be set, and be >= guarantee[{resource}]"
    for resource in above(deserved, capability):
        yield f"deserved[{resource}] must be <= capability[{resource}]"
    parent = spec.get("parent") or "root"
    if parent != "root" and parent != (old or {}).get("spec", {}).get("parent"):
        if parent == name:
            yield f"queue {name} cannot use itself as parent"
        elif parent not in (other["metadata"]["name"] for other in api.list("Queue")):
            yield f'failed to get parent queue of queue {name}: queue.scheduling.volcano.sh "{parent}" not found'


def not_played(spec):
    """What Volcano would act on in a valid job, and the stand-in does not."""
    yield from (key for key in ("volumes", "ttlSecondsAfterFinished") if key in spec)
    yield from spec.get("plugins", {}).keys() - {"env", "svc", "pytorch"}
    for level in (spec, *spec["tasks"]):
        yield from (key for key in ("dependsOn", "partitionPolicy") if key in level)
        for policy in level.get("policies", []):
            yield from events_of(policy) - PLAYED_EVENTS
            yield from {policy["action"]} - PLAYED_ACTIONS
            if "timeout" in policy:
                yield "a policy with a timeout"
