from pathlib import Path

import pytest

from trainstack.common.checks import Caution
from trainstack.common.names import Scope
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.runs.model import JobMetadata
from trainstack.targets import parse_target
from trainstack.targets.volcengine import doctor
from trainstack.targets.volcengine.api import request_model
from trainstack.targets.volcengine.render import job_request
from trainstack_trainer.node.manifest import Manifest
from trainstack_trainer.node.placement import node_values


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
                "volcengine": {"flexible": "ml.pni2l", "rdma_interfaces": 1},
            },
            {
                "FlexibleResourceClaim": {
                    "Family": "ml.pni2l",
                    "Cpu": 8,
                    "MemoryGiB": 64,
                    "GpuCount": 1,
                    "GpuType": "NVIDIA-A800-SXM4-80GB",
                    "RdmaEniCount": 1,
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
        ({"volcengine": {"rdma_interfaces": 4}}, "Add `flexible`", False),
        ({"priority": 10}, "from 1 to 9", False),
        ({"volcengine": {"registry_username": "a", "registry_token": "hunter2"}}, "one of the run's `secrets`", False),
        ({"volcengine": {"request": {"ResourceConfig": {"Roles": [{}]}}}}, "breaks the job's `Roles`", False),
    ],
)
def test_mistakes_are_found_offline(run, message, warning):
    (problem,) = plan(**run).problems
    assert message in str(problem) and problem.warning == warning and "hunter2" not in str(problem)


@pytest.mark.parametrize(
    ("image", "kind"),
    [
        ("vemlp-cn-beijing.cr.volces.com/preset-images/python:3.10", "Prebuild"),
        ("team-cn-beijing.cr.volces.com/vemlp-tools/train:1", "VolcEngine"),
        ("vemlp-fans/train:1", "Public"),
    ],
)
def test_the_image_s_type_follows_from_its_registry_and_is_no_scheduling_term(image, kind):
    stack = plan(image=image, retries=1)
    rendered = stack.target.render_job(stack.runs["a"], Scope("p", "s", Path("/")))
    assert rendered.request["body"]["RuntimeConfig"]["Image"]["Type"] == kind
    assert "MachineFailure" in rendered.request["body"]["RetryConfig"]["Triggers"]
    implied = {"instance_type": "ml.g3i.8xlarge", "zone": "cn-beijing-a"}
    assert rendered.scheduling == {"volcengine": implied, "queue": "shared"}


def test_one_node_needs_none_of_the_platform_s_variables_and_several_do(monkeypatch):
    def values(**run):
        stack = plan(**run)
        told = job_request(stack.target, stack.runs["a"]).manifest
        return node_values(Manifest("a", "f", {}, "/d", told["variables"], "none", nodes=told["nodes"]))

    assert (values()["node_rank"], values()["master_addr"]) == ("0", "127.0.0.1")
    platform = {"MLP_ROLE_INDEX": "1", "MLP_WORKER_0_HOST": "worker-0", "MLP_WORKER_0_PORT": "22"}
    for name, value in (platform | {"TRAINSTACK_MASTER_PORT": "29500"}).items():
        monkeypatch.setenv(name, value)
    assert int(values()["master_port"]) > 1023
    assert values(volcengine={"master_port": 29500})["master_port"] == "29500"
    assert [values(nodes=2)[key] for key in ("node_rank", "master_addr", "master_port")] == list(platform.values())


def test_doctor_warns_of_the_single_sdk_package_only_if_that_has_code(tmp_path, monkeypatch):
    installed = tmp_path / "volcengine_python_sdk-5.0.27.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: volcengine-python-sdk\nVersion: 5.0.27\n")
    (installed / "RECORD").write_text(f"{installed.name}/METADATA,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    stack = plan()
    libraries = next(doctor.checks(stack.target, stack))
    assert "volcenginesdk-vepfs" in libraries.probe()
    (tmp_path / "volcenginesdkcore").mkdir()
    (tmp_path / "volcenginesdkcore" / "rest.py").touch()
    (installed / "RECORD").write_text("volcenginesdkcore/rest.py,,\n")
    with pytest.raises(Caution, match=r"5\.0\.27 has the same files"):
        libraries.probe()


def test_our_marks_fit_a_description_and_other_text_is_not_taken_for_them():
    marks = JobMetadata(
        "n" * 35, "f" * 32, "d" * 8, "l" * 16, "c" * 16, 999, "r" * 8, 99, "3650d23h59m59s", 999, 9999, 99999, "/" * 197
    )
    assert len(marks.text()) <= 500 and JobMetadata.parse(marks.text()) == marks
    assert [JobMetadata.parse(text) for text in (None, "a job", "{}", "[]")] == [None] * 4
