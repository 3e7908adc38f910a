"""Real training in real pods."""

import gzip
import os
import random
import shutil
from pathlib import Path

import pytest
import yaml

from tests.harness.kubernetes_bed import needed

pytestmark = pytest.mark.targets("kubeflow")
REPOSITORY = Path(__file__).parents[2]


@pytest.mark.core
def test_the_llama_trains_on_two_pods_and_the_sdk_sees_it(project):
    from kubeflow.trainer import KubernetesBackendConfig, TrainerClient

    llama = {"trainer": {"workload": "llama", "steps": 150}, "nodes": 2, "gpus_per_node": 1, "queue": "q"}
    llama["trainer"]["device"] = "cpu"
    idle = project.probe("idle", memory_per_node="200Mi")  # Limits without a device break the SDK's listing.
    project.write({"llama": llama | {"wait": "completed"}, "idle": idle}, queues={"q": {"gpus": 2}})
    previewed = project.preview()
    assert "denied" not in previewed and "failed" not in previewed
    assert "running: step" in project.up()
    run = project.outputs()["runs"]["llama"]
    assert run["metrics"]["step"] == 150 and run["metrics"]["loss"] < 3
    assert len(list(project.bed.here(run["checkpoint"]).glob("*.distcp"))) == 2
    assert "node 1 completed" in project.trainstack("logs", "llama", "--node", "1")

    sdk = TrainerClient(
        KubernetesBackendConfig(namespace=project.bed.namespace, config_file=str(project.bed.kubeconfig))
    )
    assert {job.name: (job.status, job.num_nodes) for job in sdk.list_jobs()}[run["id"]] == ("Complete", 2)
    assert any("step 150/150" in line for line in sdk.get_job_logs(run["id"]))


def test_the_example_function_trains_on_the_shipped_runtime(project):
    shutil.copytree(REPOSITORY / "examples", project.path / "examples")
    labels = bytes(random.Random(0).choices(range(10), k=400))
    images = b"".join(bytes(78 * label) + b"\xff" * 78 + bytes(706 - 78 * label) for label in labels)
    (project.bed.shared / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images))
    (project.bed.shared / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))
    example = yaml.safe_load((REPOSITORY / "stacks" / "Pulumi.kueue.yaml").read_text())["config"]
    run = {
        key: value
        for key, value in example["runs"]["fashion"].items()
        if key not in ("image", "mounts", "cpus_per_node")
    }
    run |= {"params": {"data": "/shared", "epochs": 4, "batch": 20, "lr": 0.02}, "memory_per_node": "2Gi"}
    run |= {"kubernetes": {"runtime": "torch-distributed"}, "env": {"EMPTY": ""}}
    project.write({"fashion": run}, queues=example["queues"])
    assert "own restart policy applies" in project.preview()
    project.up()
    assert project.outputs()["runs"]["fashion"]["metrics"]["loss"] < 1
    assert project.bed.get("trainingruntimes") == []
    project.up("--refresh", "--expect-no-changes")


def test_a_python_function_arrives_without_a_shell(project):
    project.write()
    project.write_program(f"""
import pulumi
from trainstack import Storage, TrainingRun

def count(text):
    return {{"length": len(text + "$HOME `id` $$ \\\\\\\\ $(PET_NNODES)")}}

run = TrainingRun("f", function=count, params={{"text": "$(id)"}}, launcher="direct", wait="completed",
                  image=pulumi.Output.from_input({os.environ["TEST_IMAGE"]!r}))
""")
    assert "its output folder is on no mount" in project.up()
    assert project.outputs()["runs"]["f"]["metrics"] == {"length": len("$(id)$HOME `id` $$ \\\\ $(PET_NNODES)")}


def test_a_snapshot_of_50_mb_goes_through_the_bucket(project):
    import boto3

    endpoint, bucket, keys = needed("TEST_S3_ENDPOINT"), needed("TEST_S3_BUCKET"), needed("TEST_S3_SECRET_KEY")
    weights = random.Random(0).randbytes(50_000_000)
    (project.path / "src" / "weights.bin").write_bytes(weights)
    project.finish("a")
    runs = {"a": project.probe("a", wait="completed")}
    project.write(runs)
    assert "Set `target.code_store`" in project.preview(ok=False)

    store = {"endpoint": endpoint, "bucket": bucket, "prefix": "a b/ü", "access_key": needed("TEST_S3_ACCESS_KEY")}
    project.write(runs, target={"code_store": store})
    project.pulumi("config", "set", "--secret", "--path", "target.code_store.secret_key", keys)
    project.up()
    assert next(project.bed.here(project.starts("a")[0]["output"]).glob("code-*/weights.bin")).read_bytes() == weights
    assert keys not in project.state_file.read_text() + project.trainstack("render")
    project.assert_no_changes()

    s3 = boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=store["access_key"], aws_secret_access_key=keys)
    ours = {"Bucket": bucket, "Prefix": f"a b/ü/{project.bed.namespace}/"}
    assert s3.list_objects_v2(**ours)["KeyCount"] == 1
    project.destroy()
    assert s3.list_objects_v2(**ours)["KeyCount"] == 0 and project.bed.objects() == []


@pytest.mark.parametrize("target", ["local", "kubeflow"])
@pytest.mark.core
def test_a_run_under_the_current_pulumi_in_a_repository_of_uvs(project, target):
    project.environment["PATH"] = f"{needed('TEST_CURRENT_PULUMI_BIN')}:{project.environment['PATH']}"
    assert "v3.125" not in project.command("pulumi", "version")
    repository = project.path.parent
    (repository / "pyproject.toml").write_text('[project]\nname = "lab"\nversion = "1"\nrequires-python = ">=3.11"\n')
    project.command("uv", "lock", "--offline", cwd=repository)
    project.finish("a")
    runs, queues = {"a": project.probe("a", queue="q", gpus=1, time_limit="1h", wait="completed")}, {"q": {"gpus": 1}}
    if target == "kubeflow":
        project.write(runs, queues=queues)
    else:
        runs["a"]["args"][0] = str(project.bed.shared)
        project.write_config({"target": {"emulate_gpus": 1}, "runs": runs, "queues": queues})
    policies = ("--policy-pack", "policy", "--policy-pack-config", "policy/limits.json")
    project.preview(*policies)
    project.up(*policies)
    assert project.status()["a"]["metrics"]["loss"] == 0.25
    project.up("--refresh", "--expect-no-changes")
    project.destroy()
    assert project.bed.objects() == [] and not (repository / ".venv").exists()
