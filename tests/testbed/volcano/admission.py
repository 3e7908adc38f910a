"""The webhook's defaults and refusals for Jobs and PodGroups. The paths below are under pkg/webhooks/admission."""

import copy

from kubernetes.client import ApiException

from .api import explain, new
from .queues import children

PLUGINS = {"env", "svc", "ssh", "pytorch", "tensorflow", "mpi", "ray", "hcclrank"}
NEED_SVC = {"pytorch", "tensorflow", "mpi", "ray"}
EVENTS = {"*", "PodFailed", "PodEvicted", "PodPending", "TaskCompleted", "TaskFailed", "Unknown", "JobUpdated"}
PLAYED_EVENTS = {"*", "PodFailed", "PodEvicted", "TaskCompleted"}
PLAYED_ACTIONS = {"RestartJob", "AbortJob", "TerminateJob", "CompleteJob", "ResumeJob"}
ACTIONS = PLAYED_ACTIONS | {"RestartTask", "RestartPod", "RestartPartition"}


def events_of(policy):
    return set(filter(None, [*policy.get("events", []), policy.get("event")]))


def _stored_template(api, task):
    """Models `validateTaskTemplate` in jobs/validate/admit_job.go. The API server runs the same Go code."""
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
    """Models `createPatch` in jobs/mutate/mutate_job.go."""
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
    if "mpi" in spec.get("plugins", {}):
        spec["plugins"].setdefault("ssh", [])
    if tasks != job.get("spec", {}).get("tasks", []):  # `mutateSpec` then replaces all of them.
        _reserialise(api, spec)
    return spec


def _policy_faults(policies):
    """Models `validatePolicies` in jobs/validate/util.go."""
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
        if events and policy.get("action") not in ACTIONS:
            yield f"invalid policy action {policy.get('action')}"
        seen |= events
        codes |= {code} - {None}
    if "*" in seen and len(seen) > 1:
        yield "if there's * here, no other policy should be here"


def _shape_faults(spec):
    """The checks that `validateJobCreate` and `validateJobUpdate` share."""
    if spec.get("networkTopology", {}).keys() >= {"highestTierAllowed", "highestTierName"}:
        yield "must not specify 'highestTierAllowed' and 'highestTierName' in networkTopology simultaneously"
    tasks = spec.get("tasks", [])
    for task in tasks:
        if task.get("minAvailable", 0) > task.get("replicas", 0):
            yield f"'minAvailable' is greater than 'replicas' in task: {task.get('name')}"
    if spec.get("minAvailable", 0) > sum(task.get("replicas", 0) for task in tasks):
        yield "job 'minAvailable' should not be greater than total replicas in tasks"


def _submission_faults(queues, name, what):
    if name not in queues:
        words = "job queue" if what == "job" else "queue"
        yield f'unable to find {words}: queue.scheduling.volcano.sh "{name}" not found'
    elif (state := queues[name].get("status", {}).get("state", "")) != "Open":
        yield f"can only submit {what} to queue with state `Open`, queue `{name}` status is `{state}`"


def group_faults(api, group, old):
    """Models `checkQueueState` in podgroups/validate/validate_podgroup.go."""
    if name := group.get("spec", {}).get("queue"):
        yield from _submission_faults(api.by_name("Queue"), name, "PodGroup")


def _new_job_faults(api, job):
    """Models `validateJobCreate` in jobs/validate/admit_job.go."""
    spec = job["spec"]
    if not spec.get("tasks"):
        yield "No task specified in job spec"
        return
    names = [task["name"] for task in spec["tasks"]]
    for position, task in enumerate(spec["tasks"]):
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
    yield from _shape_faults(spec)
    yield from _policy_faults(spec.get("policies", []))
    yield from (f"unable to find job plugin: {name}" for name in spec.get("plugins", {}).keys() - PLUGINS)
    queues, name = api.by_name("Queue"), spec["queue"]
    yield from _submission_faults(queues, name, "job")
    if name == "root":
        yield "can not submit job to root queue"
    elif below := children(queues, name):
        yield f"can only submit job to leaf queue, queue `{name}` has {len(below)} child queues"


def _frozen(spec):
    def without(fields, *keys):
        return {key: value for key, value in copy.deepcopy(fields).items() if key not in keys and value}

    tasks = [without(task, "replicas", "minAvailable") for task in spec.get("tasks", [])]
    return without(spec, "minAvailable", "priorityClassName") | {"tasks": tasks}


def job_faults(api, job, old):
    """Models `AdmitJobs` and `validateJobUpdate` in jobs/validate/admit_job.go."""
    if not old:
        yield from _new_job_faults(api, job)
        return
    yield from _shape_faults(job.get("spec", {}))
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
