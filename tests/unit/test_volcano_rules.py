"""The rules of Volcano's stand-in, with an API server in memory and a clock that the test moves."""

import copy
import json
import uuid

import pytest
from kubernetes.client import ApiException

from tests.testbed.volcano import admission, manifests, queue_rules
from tests.testbed.volcano.__main__ import one_pass
from tests.testbed.volcano.api import Api, identity, leaving, new, now, path, reference
from tests.testbed.volcano.controller import JobController
from tests.testbed.volcano.jobs import phase_of
from tests.testbed.volcano.resources import finished

GPU = "nvidia.com/gpu"
RESTART = [{"events": ["PodFailed", "PodEvicted"], "action": "RestartJob"}]


def refusal(status, reason, message):
    error = ApiException(status)
    error.body = json.dumps({"reason": reason, "message": message})
    return error


class World(Api):
    """One node with 10 GPUs, and the queue `q`, which may use 2. The test plays the kubelet."""

    def __init__(self):
        self._said, self.stored, self.time, self.writes, self.refusing = {}, {}, 0, 0, False
        self.controller = JobController(self, clock=lambda: self.time)
        self.create(new("Node", "n", spec={}, status={"allocatable": {"cpu": "8", GPU: "10", "pods": "110"}}))
        self.create(queue("q", capability=2))

    def call(self, method, url, body=None, ignore=(), **query):
        body, address = copy.deepcopy(body), url.removesuffix("/status").removesuffix("/binding")
        if method == "GET":
            items = [each for each in self.stored.values() if path(each["kind"]) == url]
            return {"items": copy.deepcopy(items), "metadata": {"resourceVersion": "1"}}
        if method == "POST" and address == url:
            return self._add(f"{url}/{body['metadata']['name']}", body)
        if not (thing := self.stored.get(address)):
            return None
        if url.endswith("/binding"):
            thing["spec"]["nodeName"] = body["target"]["name"]
        elif method == "PUT":
            thing["status"] = body["status"]
        elif method == "PATCH":
            thing.get("spec", {}).update(body.get("spec", {}))
        elif "nodeName" in thing.get("spec", {}) and not finished(thing):
            thing["metadata"]["deletionTimestamp"] = now()
        else:
            return self._tell("DELETED", self.stored.pop(address))
        return self._tell("MODIFIED", thing)

    def _add(self, address, thing):
        if address in self.stored:
            return None
        if thing["kind"] == "Pod":
            if self.refusing:
                raise refusal(403, "Forbidden", f'pods "{thing["metadata"]["name"]}" is forbidden: exceeded quota')
            thing["status"] = {"phase": "Pending"}
        thing["metadata"] |= {"uid": str(uuid.uuid4()), "generation": 1, "creationTimestamp": f"{self.writes:09}"}
        self.stored[address] = thing
        return self._tell("ADDED", thing)

    def _tell(self, how, thing):
        self.writes += 1
        if thing["kind"] in ("Pod", "Command"):
            self.controller.news.append((how, copy.deepcopy(thing)))
        return copy.deepcopy(thing)

    def settle(self):
        for _ in range(20):
            before = self.writes
            assert one_pass(self, self.controller)
            if self.writes == before:
                return
        pytest.fail("The stand-in does not come to rest.")

    def get(self, kind, name):
        return self.by_name(kind)[name]

    def submit(self, name, *tasks, **spec):
        defaults = {"queue": "q", "schedulerName": "volcano", "maxRetry": 3, "tasks": list(tasks) or [task()]}
        defaults["minAvailable"] = sum(each["replicas"] for each in defaults["tasks"])
        self.create(new("Job", name, "ns", spec=defaults | spec))
        self.settle()

    def gang(self, name, size=2, pods=2, queue="q"):
        """A PodGroup with pods that no Volcano Job owns, as Trainer makes them."""
        spec = {"queue": queue, "minMember": size, "minResources": {GPU: str(size)}}
        self.create(new("PodGroup", name, "ns", spec=spec))
        for index in range(pods):
            pod = new("Pod", f"{name}-{index}", "ns", spec=task()["template"]["spec"] | {"schedulerName": "volcano"})
            pod["metadata"]["annotations"] = {manifests.GROUP_NAME: name}
            self.create(pod)
        self.settle()

    def run(self):
        for pod in self.list("Pod"):
            if "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
                self.set_status(pod, {"phase": "Running"})
        self.settle()

    def end(self, name, code):
        """As the kubelet does, this removes a deleted pod right after it has told how the pod ended."""
        pod, containers = self.get("Pod", name), [{"state": {"terminated": {"exitCode": code}}}]
        self.set_status(pod, {"phase": "Failed" if code else "Succeeded", "containerStatuses": containers})
        if leaving(pod):
            self.delete(pod)
        self.settle()

    def phase(self, name):
        return phase_of(self.get("Job", name))

    def groups(self):
        return {name.split("-")[0]: group["status"]["phase"] for name, group in self.by_name("PodGroup").items()}

    def events(self, kind, reason):
        found = [each for each in self.list("Event") if each["involvedObject"]["kind"] == kind]
        return [(each["type"], each["message"]) for each in found if each["reason"] == reason]


def task(replicas=1, name="t", resources=None, **fields):
    container = {"name": "c", "resources": resources or {"requests": {GPU: "1"}}}
    return {"name": name, "replicas": replicas, "template": {"spec": {"containers": [container]}}} | fields


def queue(name, parent="root", **gpus):
    spec = {field: {GPU: str(number)} for field, number in gpus.items()}
    if "guarantee" in spec:
        spec["guarantee"] = {"resource": spec["guarantee"]}
    return new("Queue", name, spec=spec | {"parent": parent}, status={"state": "Open"})


@pytest.fixture
def world():
    return World()


def wait_out_the_retries(world):
    while delays := world.controller.delays():
        world.time += min(delays) + 1e-6
        world.settle()


def test_a_job_whose_pods_are_refused_is_terminated_at_the_sixteenth_failure(world):
    world.refusing = True
    world.submit("j")
    assert world.phase("j") == "Pending"
    wait_out_the_retries(world)
    assert (world.phase("j"), round(world.time), world.groups()) == ("Terminated", 164, {})
    assert world.events("Job", "ExecuteAction") == [("Normal", "Job failed on action SyncJob for retry limit reached")]
    severities, messages = zip(*world.events("Job", "FailedCreate"), strict=True)
    assert severities == ("Warning",) * 16
    assert messages[0].startswith("Error creating pods: [failed to create pod j-t-0, err: &errors.StatusError{")
    assert messages[-1].startswith("(combined from similar events): Error creating pods: [")
    assert r'Message:"pods \"j-t-0\" is forbidden: exceeded quota", Reason:"Forbidden"' in messages[-1]


def test_pods_that_are_no_longer_refused_are_made_at_the_next_retry(world):
    world.refusing = True
    world.submit("j")
    world.refusing = False
    world.settle()
    assert not world.list("Pod")
    wait_out_the_retries(world)
    assert list(world.by_name("Pod")) == ["j-t-0"]


def test_a_job_whose_queue_is_gone_is_terminated_too(world):
    world.submit("j", queue="gone")
    wait_out_the_retries(world)
    assert world.phase("j") == "Terminated" and not world.events("Job", "FailedCreate")


@pytest.mark.parametrize(("code", "phase"), [(143, "Terminated"), (0, "Aborted")])
def test_a_deleted_pod_fails_before_it_counts_as_evicted_unless_it_exits_with_zero(world, code, phase):
    policies = [{"event": "PodEvicted", "action": "AbortJob"}, {"event": "PodFailed", "action": "TerminateJob"}]
    world.submit("j", policies=policies)
    world.run()
    world.delete(world.get("Pod", "j-t-0"))
    world.settle()
    assert world.phase("j") == "Running"
    world.end("j-t-0", code)
    assert world.phase("j") == phase and not world.list("Pod")


def test_the_last_retry_keeps_the_failed_pod_and_does_not_count_it(world):
    world.submit("j", maxRetry=2, policies=RESTART)
    for _ in range(2):
        world.run()
        world.end("j-t-0", 1)
    status, (pod,) = world.get("Job", "j")["status"], world.list("Pod")
    assert (world.phase("j"), status["retryCount"], world.groups()) == ("Failed", 2, {})
    assert pod["metadata"]["annotations"]["volcano.sh/job-retry-count"] == "1" and "failed" not in status
    assert [each["status"] for each in status["conditions"]] == ["Pending", "Running", "Restarting", "Failed"]


def test_a_job_stays_restarting_until_its_new_group_is_let_in(world):
    world.submit("first", task(2), policies=RESTART)
    world.run()
    world.submit("second", task(2))
    world.end("first-t-0", 1)
    world.end("first-t-1", 143)
    world.run()
    assert (world.phase("first"), world.groups()["first"]) == ("Restarting", "Pending")
    assert world.get("Job", "first")["status"]["retryCount"] == 1
    world.end("second-t-0", 0)
    world.end("second-t-1", 0)
    assert (world.phase("first"), world.phase("second")) == ("Pending", "Completed")


def test_a_command_is_obeyed_once(world):
    def command(action):
        world.create(new("Command", "c", "ns", action=action, target=reference(world.get("Job", "j"))))
        world.settle()

    world.submit("j")
    world.run()
    command("AbortJob")
    assert world.phase("j") == "Aborting"
    world.end("j-t-0", 143)
    assert world.phase("j") == "Aborted" and not world.list("Command")
    ((severity, message),) = world.events("Job", "CommandIssued")
    assert severity == "Normal" and message.startswith("Start to execute command AbortJob,")
    command("ResumeJob")
    world.run()
    assert (world.phase("j"), world.get("Job", "j")["status"]["retryCount"]) == ("Running", 1)


def test_a_group_that_loses_an_ended_pod_holds_its_share_again(world):
    world.gang("dead")
    world.run()
    world.end("dead-0", 1)
    assert world.groups() == {"dead": "Unknown"}
    world.end("dead-1", 1)
    assert world.groups() == {"dead": "Completed"}
    world.delete(world.get("Pod", "dead-1"))
    world.settle()
    world.gang("next", size=1, pods=1)
    assert world.groups() == {"dead": "Inqueue", "next": "Pending"}


def test_only_a_normal_event_says_that_the_queue_is_full(world):
    world.submit("job", task(3))
    world.gang("gang", size=3, pods=3)
    full = ("Normal", f"queue resource quota insufficient: insufficient {GPU}")
    assert [event for event in world.events("PodGroup", "Unschedulable") if "quota" in event[1]] == [full, full]
    job_group, gang = world.list("PodGroup")
    assert job_group["status"] == {"phase": "Pending"} and not world.events("Job", "PodGroupPending")
    summary = "pod group is not ready, 3 Pending, 3 minAvailable; Pending: 3 Unschedulable"
    assert gang["status"]["conditions"][0]["message"] == f"3/3 tasks in gang unschedulable: {summary}"
    assert world.get("Pod", "gang-0")["status"]["conditions"][0]["message"] == summary


def test_a_parent_is_no_cap(world):
    for name in ("a", "b"):
        world.create(queue(name, parent="q", capability=2))
        world.gang(name, queue=name)
    assert world.groups() == {"a": "Running", "b": "Running"}
    assert world.get("Queue", "q")["status"]["allocated"][GPU] == "4"


def test_what_is_guaranteed_to_one_queue_is_kept_from_the_others(world):
    world.create(queue("other", deserved=9, guarantee=9))
    world.gang("g")
    assert world.groups() == {"g": "Pending"}


def test_the_cluster_lets_in_a_fifth_more_than_it_has(world):
    world.create(queue("free"))
    world.gang("fits", size=9, pods=9, queue="free")
    world.submit("over", task(2))
    world.submit("beyond", task(2))
    assert world.groups() == {"fits": "Running", "over": "Inqueue", "beyond": "Pending"}
    assert ("Normal", f"resource in cluster is overused: overused {GPU}") in world.events("PodGroup", "Unschedulable")
    told = [world.get("Pod", f"over-t-{index}")["status"]["conditions"][0] for index in (0, 1)]
    assert [each["reason"] for each in told] == ["Schedulable", "Unschedulable"]
    assert told[1]["message"] == f"0/1 nodes are unavailable: 1 Insufficient {GPU}."


def test_a_limit_without_a_request_reserves_nothing(world):
    world.submit("j", task(3, resources={"requests": {"cpu": "500m"}, "limits": {"memory": "1Gi", GPU: "1"}}))
    least = {"cpu": "1500m", "requests.cpu": "1500m", "limits.memory": "3Gi", "pods": "3", "count/pods": "3"}
    assert world.list("PodGroup")[0]["spec"]["minResources"] == least


@pytest.mark.parametrize(("size", "priorities", "gpus"), [(2, {}, "11"), (3, {}, "12"), (3, {"high": 1}, "21")])
def test_which_pods_make_up_the_least_resources(world, size, priorities, gpus):
    large = task(2, "large", {"requests": {GPU: "10"}}, minAvailable=1)
    large["template"]["spec"]["priorityClassName"] = "high"
    job = world.create(new("Job", "j", "ns", spec={"minAvailable": size, "tasks": [task(2, minAvailable=1), large]}))
    least = manifests.pod_group(job, priorities)["spec"]["minResources"]
    assert least[GPU] == least[f"requests.{GPU}"] == gpus


def test_a_group_needs_an_open_queue(world):
    world.create(queue("closed") | {"status": {"state": "Closed"}})
    for name, count in (("q", 0), ("closed", 1), ("absent", 1)):
        assert len(list(admission.group_faults(world, {"spec": {"queue": name}}, None))) == count


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (queue("new", "q", capability=2), None),
        (queue("new", "q", deserved=1), f"deserved (cpu 0.00, memory 0.00, {GPU} 1000.00) exceeds"),
        (queue("new", "q", deserved=0), "sum of children's deserved"),
        (queue("new", "lab", deserved=1, guarantee=1), "sum of children's guarantee"),
        (queue("new", "lab", capability=8, deserved=1), None),
        (queue("new", "lab", deserved=2), "sum of children's deserved"),
        (queue("team", "lab", deserved=4), None),
        (queue("new", "plain", capability=9), f"[{GPU}]=9000.00 exceeds its ancestor's capability=8000.00"),
        (queue("lab", capability=5, deserved=4), "smaller than its descendants' max capability=6000.00"),
        (queue("lab", capability=8, deserved=2), "queue lab validation failed: sum of children's deserved"),
        (queue("new", "level4"), None),
        (queue("new", "level5"), "maximum allowed depth of 5"),
        (queue("new", "busy"), "it has allocated Pods: 1"),
        (queue("new", capability=0.5), "must be an integer"),
        (queue("root", None, capability=1), "cannot be modified"),
    ],
)
def test_the_rules_between_queues(world, change, words):
    for each in (
        queue("root", None),
        queue("lab", capability=8, deserved=4),
        queue("team", "lab", deserved=3),
        queue("plain", "lab"),
        queue("level3", "plain", capability=6),
        queue("level4", "level3"),
        queue("level5", "level4"),
        queue("busy") | {"status": {"allocated": {"pods": "1"}}},
    ):
        world.create(each)
    faults = list(queue_rules.queue_faults(world, change, world.by_name("Queue").get(identity(change)[1])))
    assert [words in fault for fault in faults] == [True] if words else not faults
