"""The real Airflow, whose workers have nothing of trainstack installed."""

import json
import shlex

import pytest

from tests.harness.airflow_bed import token
from tests.harness.waiting import eventually

pytestmark = pytest.mark.targets("airflow")


@pytest.mark.core
def test_the_mlp_trains_on_two_nodes_and_the_api_alone_tells_of_it(project):
    options = {"tags": ["{{ ds }}"], "owner": "it's {% me %}", "worker_queue": "gpu"}
    project.write({"mlp": {"trainer": {"workload": "mlp"}, "nodes": 2, "wait": "completed", "airflow": options}})
    project.up()
    eventually(lambda: project.bed.runs("success"), "the DAG's last tasks", pause=0.5)
    (run,) = project.bed.runs("success")
    tasks = project.bed.call("GET", f"{run}/taskInstances")["task_instances"]
    assert sorted(task["task_id"] for task in tasks) == ["clean_up", "node_0", "node_1", "prepare", "summary"]
    assert {task["queue"] for task in tasks} == {"gpu"}
    dag = project.bed.call("GET", run.partition("/dagRuns")[0])
    assert dag["owners"] == [options["owner"]] and "{{ ds }}" in [tag["name"] for tag in dag["tags"]]
    summary = project.bed.call("GET", f"{run}/taskInstances/summary/xcomEntries/return_value")["value"]
    assert [node["state"] for node in summary] == ["success", "success"]

    project.bed.shared.rename(project.bed.folder / "out of sight")
    status = project.status()["mlp"]
    assert (status["state"], status["metrics"]["step"]) == ("completed", 50)
    assert project.trainstack("logs", "mlp", "-f").count("step 50/50") == 1
    assert "node 1 completed" in project.trainstack("logs", "mlp", "--node", "1")


def test_runs_take_their_slots_whole_and_nodes_share_no_gpu(project):
    setup = "export TEXT_ORDER=$CUDA_DEVICE_ORDER"
    runs = {name: project.probe(name, nodes=2, gpus_per_node=1, queue="q", setup=setup) for name in "ab"}
    project.write(runs, queues={"q": {"gpus": 3}})
    project.up()
    first = project.await_starts(None, 2)
    (running,) = {start["name"] for start in first}
    assert len({start["env"]["CUDA_VISIBLE_DEVICES"] for start in first}) == 2
    assert {start["env"]["TEXT_ORDER"] for start in first} == {"PCI_BUS_ID"}
    (waiting,) = set(runs) - {running}
    project.await_reason(waiting, "2 of 3 are in use")

    guest = project.other_stack("guest")
    guest.write(
        {"big": guest.probe("big", gpus=4, queue="q")},
        queues={"q": {"existing": project.outputs()["queues"]["q"]["name"]}},
    )
    assert "needs 4 GPUs and could never start" in guest.preview(ok=False)
    project.finish(running)
    project.await_starts(waiting, 2)


def test_a_node_that_never_comes_is_named_and_the_dag_run_fails(project):
    options = {"start_timeout": "2s"}
    project.write(
        {"a": project.probe("a", nodes=2, gpus_per_node=17, processes_per_node=1, wait="completed", airflow=options)}
    )
    assert "node 1 did not start within 2 s" in project.up(ok=False)
    assert project.bed.runs("failed") and not project.starts("a")


def test_an_import_error_and_missing_credentials_are_shown(project):
    project.write({"a": project.probe("a", airflow={"task": {"no_such_argument": 1}})})
    printed = project.up(ok=False)
    assert "cannot import the run's DAG" in printed and "no_such_argument" in printed
    project.write({"a": project.probe("a")})
    project.environment["AIRFLOW_USERNAME"] = "viewer"
    assert "Ask for a role" in project.up(ok=False)
    del project.environment["AIRFLOW_USERNAME"]
    assert "Export AIRFLOW_USERNAME" in project.up(ok=False)
    project.environment["AIRFLOW_USERNAME"] = "admin"
    project.destroy()
    assert project.bed.objects() == []


@pytest.mark.core
def test_secrets_stay_out_of_the_dags_folder_and_are_removed_afterwards(project):
    project.write({"a": project.probe("a", secrets={"PROBE_TOKEN": "s3cr3t-value"})})
    project.up()
    assert project.await_starts("a")[0]["token"] == "eulav-t3rc3s"
    assert not any(b"s3cr3t" in path.read_bytes() for path in project.bed.dags.rglob("*") if path.is_file())
    assert "admin" not in json.dumps(project.resources())
    (dag_id,) = project.bed.dag_ids()

    def variables():
        return project.bed.call("GET", "variables", variable_key_pattern=dag_id)["total_entries"]

    assert variables() == 1
    project.finish("a")
    eventually(lambda: not variables(), "the clean-up", pause=0.5)


def test_a_live_run_outlasts_a_dag_that_cannot_be_imported_and_a_change_of_tags(project):
    project.write({"a": project.probe("a", nodes=2)})
    project.up()
    project.await_starts("a", 2)
    project.write({"a": project.probe("a", nodes=2, airflow={"task": {"emial": "a@example.com"}})})
    assert "emial" in project.up(ok=False)
    project.write({"a": project.probe("a", nodes=2, airflow={"tags": ["new"]})})
    project.up()
    assert [event["event"] for event in project.events()] == ["started", "started"]

    project.finish("a")
    eventually(lambda: project.bed.runs("success"), "the DAG run to complete", pause=0.5)
    assert project.status()["a"]["state"] == "completed"
    (run,) = project.bed.runs()
    _, dag_id, _, run_id = run.split("/")
    chosen = {"dag_run_id": run_id, "task_ids": ["node_1"], "dry_run": False, "only_failed": False}
    project.bed.call("POST", f"dags/{dag_id}/clearTaskInstances", chosen)
    eventually(lambda: project.bed.runs("success"), "a node that is tried again to find the run complete", pause=0.5)


def test_a_run_starts_from_a_local_bundle_once_its_files_have_arrived_with_a_token_that_is_renewed(project):
    bed, used = project.bed, shlex.quote(str(project.bed.folder / "used"))
    bed.dags.rmdir()
    bed.dags = bed.dags.parents[1] / "bundle" / bed.owner
    bed.dags.mkdir()
    del project.environment["AIRFLOW_PASSWORD"]
    project.environment["AIRFLOW_TOKEN_COMMAND"] = f"mkdir {used} && echo expired || echo {token()}"
    project.write({"a": project.probe("a")})
    project.up()
    project.finish("a")
    (run,) = eventually(lambda: bed.runs("success"), "the DAG run to complete", pause=0.5)
    _, dag_id, _, run_id = run.split("/")
    assert bed.call("GET", f"dags/{dag_id}")["bundle_name"] == "trainstack"
    assert token() not in json.dumps(project.resources())

    runtime = bed.dags / "trainstack" / "_files" / dag_id / "runtime.zip"
    late = runtime.rename(runtime.with_name("late"))
    chosen = {"dag_run_id": run_id, "task_ids": ["prepare"], "dry_run": False, "only_failed": False}
    bed.call("POST", f"dags/{dag_id}/clearTaskInstances", chosen)

    def is_in(state):
        return bed.call("GET", f"{run}/taskInstances/prepare")["state"] == state

    eventually(lambda: is_in("up_for_retry"), "`prepare` to miss its files", pause=0.5)
    late.rename(runtime)
    eventually(lambda: is_in("success"), "`prepare` to be tried again", pause=0.5)
