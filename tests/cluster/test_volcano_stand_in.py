"""Volcano's rules, on hand-written objects. They hold the stand-in to what the real Volcano does."""

import json
import os
import secrets
import subprocess

import pytest

from tests.harness.waiting import eventually

pytestmark = pytest.mark.skipif("TEST_KUBECONFIG" not in os.environ, reason="TEST_KUBECONFIG is not set")
QUEUES, GROUPS = "queues.scheduling.volcano.sh", "podgroups.scheduling.volcano.sh"
SLEEP = "trap exit TERM; sleep 300 & wait"
ONE_FAILS = f'[ "$VC_TASK_INDEX" = 0 ] && exit 7; {SLEEP}'


class Cluster:
    """A namespace, and a queue of the same name."""

    def __init__(self):
        self.name = f"test-{secrets.token_hex(4)}"

    def kubectl(self, *words, stdin=None, ok=True):
        command = ["kubectl", "--kubeconfig", os.environ["TEST_KUBECONFIG"], "--namespace", self.name, *words]
        done = subprocess.run(command, input=stdin and json.dumps(stdin), capture_output=True, text=True)
        assert (done.returncode == 0) == ok, done.stderr or done.stdout
        return done.stdout if ok else done.stderr

    def create(self, thing, *words):
        return json.loads(self.kubectl("create", "-f", "-", "-o", "json", *words, stdin=thing))

    def refusal(self, thing):
        message = self.kubectl("create", "-f", "-", "--dry-run=server", stdin=thing, ok=False)
        assert "denied the request" in message and "Forbidden" not in message
        return message

    def get(self, *words):
        found = json.loads(self.kubectl("get", *words, "-o", "json"))
        return found.get("items", found)

    def patch(self, kind, name, spec, ok=True):
        return self.kubectl("patch", kind, name, "--type", "merge", "-p", json.dumps({"spec": spec}), ok=ok)

    def await_phase(self, name, phase):
        self.kubectl("wait", f"vcjob/{name}", f"--for=jsonpath={{.status.state.phase}}={phase}", "--timeout=120s")
        return self.get("vcjob", name)["status"]

    def await_open(self, name):
        self.kubectl("wait", f"{QUEUES}/{name}", "--for=jsonpath={.status.state}=Open", "--timeout=60s")

    def await_event(self, kind, text):
        def said():
            events = self.get("events", "--field-selector", f"involvedObject.kind={kind}")
            return any(text in f"{event['reason']} {event['message']}" for event in events)

        eventually(said, text, pause=0.5)

    def job(self, name, *tasks, **spec):
        spec = {"queue": self.name, "plugins": {"env": []}, "tasks": list(tasks)} | spec
        return {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def task(script="true", cpu="10m", **fields):
    container = {"name": "main", "image": os.environ["TEST_IMAGE"], "command": ["sh", "-c", script]}
    container["resources"] = {"requests": {"cpu": cpu}}
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]}
    return {"name": "node", "replicas": 2, "template": {"spec": pod}} | fields


def queue(name, **spec):
    return {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "Queue", "metadata": {"name": name}, "spec": spec}


@pytest.fixture
def cluster():
    made = Cluster()
    made.kubectl("create", "namespace", made.name)
    made.create(queue(made.name))
    made.await_open(made.name)
    yield made
    made.kubectl("delete", "namespace", made.name, "--wait=false")
    for name in (f"{made.name}-child", made.name):
        made.kubectl("delete", QUEUES, name, "--ignore-not-found")


def test_a_job_gets_its_defaults_once_and_is_then_frozen(cluster):
    job = cluster.job("j", task(cpu="0.01"), maxRetry=0, plugins={"pytorch": []})
    del job["spec"]["tasks"][0]["name"]
    spec = cluster.create(job)["spec"]
    (stored,) = spec["tasks"]
    assert (spec["schedulerName"], spec["maxRetry"], spec["minAvailable"]) == ("volcano", 3, 2)
    assert spec["plugins"].keys() == {"pytorch", "svc"}
    assert (stored["name"], stored["maxRetry"], stored["minAvailable"]) == ("default0", 3, 2)
    assert stored["template"]["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "10m"}}
    for change in ({"maxRetry": 5}, {"tasks": [task(name="default0")]}):
        assert "may not change" in cluster.patch("vcjob", "j", change, ok=False)
    cluster.patch("vcjob", "j", {"minAvailable": 1})


def test_bad_jobs_are_refused(cluster):
    failed = {"event": "PodFailed", "action": "RestartJob"}
    for job, words in [
        (cluster.job("j", task(), task()), "duplicated task name"),
        (cluster.job("j" * 60, task()), "63"),
        (cluster.job("j", task(template={"spec": {"containers": [{"name": "Bad", "image": "i"}]}})), "Bad"),
        (cluster.job("j", task(), minAvailable=3), "minAvailable"),
        (cluster.job("j", task(), policies=[failed, failed]), "duplicate event"),
        (cluster.job("j", task(), policies=[failed | {"exitCode": 3}]), "exitCode"),
        (cluster.job("j", task(), plugins={"nothing": []}), "plugin"),
        (cluster.job("j", task(), queue=f"{cluster.name}-absent"), "unable to find job queue"),
        (cluster.job("j", task(), queue="root"), "root queue"),
    ]:
        assert words in cluster.refusal(job)


def test_the_rules_of_queues(cluster):
    child, one, two = f"{cluster.name}-child", {"cpu": "1"}, {"cpu": "2"}
    eventually(lambda: cluster.get(QUEUES, cluster.name)["spec"].get("parent") == "root")
    cluster.refusal(queue(child, deserved=two, capability=one))
    cluster.refusal(queue(child, guarantee={"resource": two}, deserved=one))
    cluster.refusal(queue(child, guarantee={"resource": one}))
    cluster.refusal(queue(child, parent=f"{cluster.name}-absent"))
    assert "sum of children's deserved" in cluster.refusal(queue(child, parent=cluster.name, deserved=one))
    group = queue("g", queue=f"{cluster.name}-absent", minMember=1) | {"kind": "PodGroup"}
    assert "unable to find queue" in cluster.refusal(group)
    assert cluster.create(queue(child, parent=cluster.name))["spec"]["reclaimable"]
    cluster.await_open(child)
    assert "leaf queue" in cluster.refusal(cluster.job("j", task()))
    for name in (cluster.name, "default", "root"):
        assert "can not be deleted" in cluster.kubectl("delete", QUEUES, name, "--dry-run=server", ok=False)


def test_a_gang_waits_without_pods_until_its_queue_has_room_for_all_of_it(cluster):
    cluster.patch(QUEUES, cluster.name, {"capability": {"cpu": "30m"}})
    cluster.create(cluster.job("first", task(SLEEP)))
    cluster.await_phase("first", "Running")
    script = 'until getent hosts "$MASTER_ADDR" >/dev/null; do sleep 0.2; done; echo $RANK $WORLD_SIZE $VC_WORKER_HOSTS'
    tasks = task(f"{script}; {SLEEP}", name="master", replicas=1), task(script, name="worker", replicas=1)
    tasks[1]["policies"] = [{"event": "TaskCompleted", "action": "CompleteJob"}]
    uid = cluster.create(cluster.job("second", *tasks, plugins={"pytorch": []}))["metadata"]["uid"]
    cluster.await_event("PodGroup", "queue resource quota insufficient")
    group = cluster.get(GROUPS, f"second-{uid}")
    assert group["status"].get("phase", "Pending") == "Pending" and "conditions" not in group["status"]
    assert not cluster.get("pods", "--selector", "volcano.sh/job-name=second")
    cluster.kubectl("delete", "vcjob", "first")
    cluster.await_phase("second", "Completed")
    assert cluster.kubectl("logs", "second-worker-0").split() == ["1", "2", "second-worker-0.second"]


def test_what_each_policy_does_about_a_failed_pod(cluster):
    restart = [{"event": "PodFailed", "action": "RestartJob"}]
    cluster.create(cluster.job("restart", task(ONE_FAILS), maxRetry=2, policies=restart))
    terminate = task(ONE_FAILS, policies=[{"exitCode": 7, "action": "TerminateJob"}])
    cluster.create(cluster.job("terminate", terminate, policies=restart))
    cluster.create(cluster.job("none", task(ONE_FAILS)))
    assert cluster.await_phase("restart", "Failed")["retryCount"] == 2
    assert "retryCount" not in cluster.await_phase("terminate", "Terminated")
    left = {"terminate-node-0": "Failed", "none-node-0": "Failed", "none-node-1": "Running"}
    left["restart-node-0"] = "Failed"
    eventually(
        lambda: {pod["metadata"]["name"]: pod["status"]["phase"] for pod in cluster.get("pods")} == left, pause=0.5
    )
    cluster.await_phase("none", "Running")


def test_an_eviction_restarts_every_pod_and_counts_as_an_attempt(cluster):
    def pods():
        return {pod["metadata"]["uid"] for pod in cluster.get("pods")}

    cluster.create(cluster.job("j", task(SLEEP), policies=[{"event": "PodEvicted", "action": "RestartJob"}]))
    cluster.await_phase("j", "Running")
    before = pods()
    cluster.kubectl("delete", "pod", "j-node-1", "--wait=false")
    eventually(lambda: len(pods() - before) == 2, "two new pods", pause=0.5)
    assert cluster.await_phase("j", "Running")["retryCount"] == 1


def test_a_deleted_pod_that_exits_with_an_error_has_failed(cluster):
    policies = [{"event": "PodEvicted", "action": "RestartJob"}, {"event": "PodFailed", "action": "TerminateJob"}]
    cluster.create(cluster.job("j", task("trap 'exit 143' TERM; sleep 300 & wait", replicas=1), policies=policies))
    cluster.await_phase("j", "Running")
    cluster.kubectl("delete", "pod", "j-node-0", "--wait=false")
    assert "retryCount" not in cluster.await_phase("j", "Terminated")
    assert not cluster.get("pods")


def test_a_refused_pod_is_reported_and_a_command_ends_its_job(cluster):
    refused = task()
    refused["template"]["spec"]["serviceAccountName"] = "absent"
    uid = cluster.create(cluster.job("j", refused))["metadata"]["uid"]
    cluster.await_event("Job", r"serviceaccount \"absent\" not found")
    target = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "name": "j", "uid": uid}
    command = {"apiVersion": "bus.volcano.sh/v1alpha1", "kind": "Command", "metadata": {"name": "abort"}}
    cluster.create(command | {"action": "AbortJob", "target": target})
    cluster.await_phase("j", "Aborted")
    cluster.await_event("Job", "CommandIssued Start to execute command AbortJob")
