from pathlib import Path

import pytest

from trainstack.common.names import Scope
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.runs.model import JobMetadata
from trainstack.targets import parse_target
from trainstack.targets.volcengine.api import request_model
from trainstack.targets.volcengine.render import job_request


def plan(**run):
    config = {
        "target": {"kind": "volcengine", "queue": "shared", "zone": "cn-beijing-a"},
        "storage": {"d": {"kind": "vepfs", "id": "vepfs-example", "mount": "/d"}},
        "queues": {"q": {"gpus": 16, "gpu_type": "A100", "volcengine": {"resource_group": "r-example"}}},
        "runs": {"a": {"module": "train", "image": "a:1", "mounts": ["d"], **run}},
    }
    return plan_stack(config, Planner(Scope("p", "s", Path("/"))), parse_target)


@pytest.mark.parametrize(
    ("run", "resource"),
    [
        ({"gpus": 2, "gpu_type": "a800"}, {"InstanceTypeId": "ml.pni2l.7xlarge"}),
        ({"gpus": 8, "gpu_type": "H20"}, {"InstanceTypeId": "ml.pni3ln.45xlarge"}),
        ({"gpus": 16, "nodes": 2, "gpu_type": "A100"}, {"InstanceTypeId": "ml.hpcpni2.28xlarge"}),
        ({"gpus": 16, "nodes": 2, "queue": "q"}, {"InstanceTypeId": "ml.pni2.28xlarge"}),
        ({"cpus_per_node": 40}, {"InstanceTypeId": "ml.g3i.12xlarge"}),
        (
            {
                "gpus": 1,
                "gpu_type": "A800",
                "cpus_per_node": 8,
                "memory_per_node": "64Gi",
                "volcengine": {"flexible": "ml.pni2l"},
            },
            {
                "FlexibleResourceClaim": {
                    "Family": "ml.pni2l",
                    "Cpu": 8,
                    "MemoryGiB": 64,
                    "GpuCount": 1,
                    "GpuType": "NVIDIA-A800-SXM4-80GB",
                }
            },
        ),
    ],
)
def test_the_resources_follow_from_the_gpus_and_the_sdk_takes_the_request(run, resource):
    stack = plan(**run)
    assert stack.problems == []
    body = job_request(stack.target, stack.runs["a"]).body
    assert resource.items() <= body["ResourceConfig"]["Roles"][0]["Resource"].items()
    assert request_model("CreateJob", body).resource_config.roles[0].replicas == run.get("nodes", 1)


@pytest.mark.parametrize(
    ("run", "message", "warning"),
    [
        ({"gpus": 8, "volcengine": {"instance_type": "ml.pni2l.7xlarge"}}, "it has 2 GPUs, and the run wants 8", False),
        ({"gpus": 8, "volcengine": {"instance_type": "ml.new.large"}}, "not known here", True),
        ({"gpus": 3, "gpu_type": "A100"}, "holds all 4 GPUs", True),
        ({"gpus": 1}, "Give `gpu_type`", False),
        ({"gpus": 1, "gpu_type": "A100", "memory_per_node": "900Gi"}, "holds all 4 GPUs", True),
        ({"gpus": 1, "cpus_per_node": 100, "volcengine": {"instance_type": "ml.pni2.3xlarge"}}, "14 CPUs", False),
        ({"priority": 10}, "from 1 to 9", False),
        ({"volcengine": {"registry_username": "a", "registry_token": "hunter2"}}, "one of the run's `secrets`", False),
        ({"volcengine": {"request": {"ResourceConfig": {"Roles": [{}]}}}}, "breaks the job's `Roles`", False),
    ],
)
def test_mistakes_are_found_offline(run, message, warning):
    (problem,) = plan(**run).problems
    assert message in str(problem) and problem.warning == warning and "hunter2" not in str(problem)


def test_our_marks_fit_a_description_and_other_text_is_not_taken_for_them():
    marks = JobMetadata(
        "n" * 35, "f" * 32, "d" * 8, "l" * 16, "c" * 16, 999, "r" * 8, 99, "3650d23h59m59s", 999, 9999, 99999, "/" * 197
    )
    assert len(marks.text()) <= 500 and JobMetadata.parse(marks.text()) == marks
    assert [JobMetadata.parse(text) for text in (None, "a job", "{}", "[]")] == [None] * 4
