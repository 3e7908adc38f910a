"""A cluster as a platform team runs it: locked down, and reached through a proxy that may go away."""

import json
import subprocess
from urllib.parse import urlsplit

import pytest
import yaml

from tests.harness.relay import Relay
from tests.harness.waiting import eventually


@pytest.mark.targets("kubeflow", "volcano")
def test_a_member_trains_in_a_restricted_namespace_with_limits_and_a_quota(project, bed):
    platform = project.other_stack("platform")
    platform.write(queues={"team": {"gpus": 2, "kubernetes": {"name": "gpus"}}})
    platform.up()
    bed.kubectl("label", "namespace", bed.namespace, "pod-security.kubernetes.io/enforce=restricted")
    bed.create("LimitRange", "small", spec={"limits": [{"type": "Container", "default": {"cpu": "50m"}}]})
    bed.create("ResourceQuota", "team", spec={"hard": {"limits.cpu": "2", "limits.memory": "8Gi"}})
    bed.create("Secret", "hub", stringData={"token": "swordfish", "SITE": "north"})
    bed.create("ConfigMap", "settings", data={"greeting": "hello"})
    bed.kubeconfig.write_text(json.dumps(bed.member()))

    options = {
        "env_from": [{"secret": "hub", "key": "token", "name": "HF_TOKEN"}, {"secret": "hub"}],
        "volumes": [{"config_map": "settings", "mount": "/etc/settings"}],
    }
    run = {"trainer": {"workload": "mlp", "steps": 20, "device": "cpu"}, "nodes": 2, "gpus_per_node": 1, "queue": "q"}
    run |= {"setup": ['echo "$(cat /etc/settings/greeting) $SITE $HF_TOKEN $(id -u)"'], "wait": "completed"}
    run |= {"cpus_per_node": 0.1, "memory_per_node": "2Gi"}
    queues = {"q": {"existing": platform.outputs()["queues"]["team"]["name"]}}
    with bed.disk() as disk:
        project.write({"a": run | {"kubernetes": options}}, queues=queues)
        said = project.preview(ok=False)
        assert "level `restricted`" in said and "kind `host`" in said and "`kubernetes.run_as_user`" in said
        options |= {
            "run_as_user": 4321,
            "pod_patch": {"containers": [{"name": "node", "securityContext": {"readOnlyRootFilesystem": True}}]},
        }
        project.write({"a": run | {"kubernetes": options}}, queues=queues, storage={"shared": disk})
        assert "FAILED" not in project.trainstack("doctor")
        project.up()
        assert project.outputs()["runs"]["a"]["metrics"]["step"] == 20
        log = project.trainstack("logs", "a")
        assert "hello north [secret] 4321" in log and "may be missing" not in log
        project.up("--refresh", "--expect-no-changes")
        project.destroy()


@pytest.mark.targets("kubeflow")
def test_a_wait_and_a_log_outlast_an_outage_behind_a_proxy_as_an_impersonated_user(project, bed):
    bed.member()
    kubeconfig = yaml.safe_load(bed.kubeconfig.read_text())
    kubeconfig["users"][0]["user"]["as"] = f"system:serviceaccount:{bed.namespace}:ada"
    count = "i=0; until [ -e /shared/stop ]; do echo line $((i += 1)); sleep 0.05; done; echo last $i"
    run = {"command": ["sh", "-c", count], "wait": "completed", "kubernetes": {"host_network": True}}
    with Relay(urlsplit(bed.server).port) as proxy:
        kubeconfig["clusters"][0]["cluster"]["proxy-url"] = f"http://{proxy.address}"
        bed.kubeconfig.write_text(json.dumps(kubeconfig))
        project.write({"a": run, "b": project.probe("b", priority=1, queue="q")}, queues={"q": {}})
        assert "you may not manage" in project.trainstack("doctor", ok=False), "it acts as the other user"
        project.write({"a": run})
        up, followed = project.start_up(), bed.folder / "followed"
        eventually(lambda: "running" in project.up_log.read_text(), "the wait to begin")
        with followed.open("w") as file:
            words = ["trainstack", "logs", "-f", "a", "--stack", project.stack]
            logs = subprocess.Popen(words, cwd=project.path, env=project.environment, stdout=file, stderr=file)
        try:
            eventually(lambda: "line 3" in followed.read_text(), "the log's first lines")
            proxy.is_down = True
            eventually(lambda: "does not answer" in project.up_log.read_text(), "the outage to be seen")
            proxy.is_down, seen = False, len(followed.read_text())
            eventually(lambda: len(followed.read_text()) > seen + 100, "the log to go on")
            (bed.shared / "stop").touch()
            assert (up.wait(), logs.wait()) == (0, 0)
        finally:
            logs.kill()
    *lines, last = [line for line in followed.read_text().splitlines() if line.startswith(("line", "last"))]
    assert lines == [f"line {number + 1}" for number in range(int(last.split()[1]))]
    assert bed.get("pods")[0]["spec"]["hostNetwork"] and proxy.asked


@pytest.mark.targets("volcano")
@pytest.mark.core
def test_fields_that_another_writer_has_set_can_still_be_changed(project, bed):
    """Volcano writes a queue's parent. A Secret that is changed by hand has another owner, as an adopted one does."""
    queues, run = {"lab": {"gpus": 4}, "q": {"gpus": 2}}, {"suspend": True, "secrets": {"TOKEN": "abcdef"}}
    project.write({"a": project.probe("a", **run)}, queues=queues)
    project.up()
    (secret,) = bed.get("secrets")
    bed.kubectl("patch", "secret", secret["metadata"]["name"], "--patch", '{"stringData": {"TOKEN": "theirs"}}')
    queues["q"]["kubernetes"] = {"parent": "lab", "deserved": 2, "guaranteed": 1}
    project.write({"a": project.probe("a", **run | {"secrets": {"TOKEN": "ghijkl"}})}, queues=queues)
    project.up()
    assert bed.get("secrets")[0]["data"] == {"TOKEN": "Z2hpamts"}
    names = {key: each["name"] for key, each in project.outputs()["queues"].items()}
    assert {each["metadata"]["name"]: each["spec"]["parent"] for each in bed.own_cluster_wide()}[names["q"]] == names[
        "lab"
    ]
    project.up("--refresh", "--expect-no-changes")
    project.destroy()
