"""What is sent to Airflow, what is refused or warned of, and how often it is asked."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.harness.canned_airflow import CannedAirflow, moment
from tests.unit.stacks import SETTINGS, definition_of, errors, plan, plan_run
from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.runs.model import Budget, JobMetadata, Submission
from trainstack.runs.status import State
from trainstack.targets import connect
from trainstack.targets.airflow import api, dag, scheduler, site
from trainstack.targets.airflow.api import Api
from trainstack.targets.airflow.folder import Folder
from trainstack.targets.airflow.stored import resource_request
from trainstack.targets.airflow.watch import Watch
from trainstack_trainer.airflow.board import XComs
from trainstack_trainer.airflow.redelivery import warning_on_a_worker
from trainstack_trainer.node import records

URL = SETTINGS["airflow"]["url"]


@pytest.fixture
def airflow(tmp_path, monkeypatch):
    made, dags = CannedAirflow(), str(tmp_path / "dags")
    (tmp_path / "dags").mkdir()
    monkeypatch.setenv("AIRFLOW_TOKEN", "token")
    monkeypatch.setattr(api.Api, "_send", lambda _, *request: made.send(*request))
    monkeypatch.setattr(scheduler, "_watches", {(URL, dags): Watch(api.Api(URL), Folder(dags), lambda: made.now)})
    yield made
    for cached in (site.version, site._option, site._has_celery):
        cached.cache_clear()


def submission(folder, name="a", target=None, **keys):
    run = {"module": "a", "output": str(folder / name), **keys}
    settings = {"dags_folder": str(folder / "dags"), **(target or {})}
    definition = definition_of(*plan_run(folder, "airflow", run, name, **settings), ledger="ledger")
    return Submission(definition, definition.handle(), "claim")


def metadata(handle, retries=0, number=1):
    return JobMetadata.of(handle, "ledger", "claim", Budget(retries, "", 0), number)


def deployed(airflow, folder, name="a", retries=0):
    """A run that another process has submitted."""
    handle = submission(folder, name).handle
    text = metadata(handle, retries).text()
    with Folder(str(folder / "dags")).publishing(handle.id, "", {"marks.json": text.encode()}, ""):
        airflow.trigger(handle.id, "trainstack-1", json.loads(text))
    return handle


def record(handle, state, started=0.0, step=7):
    records.write_record(handle.output, records.Record("a", handle.fingerprint, 0, 1, "host", 0, state, started))
    records.metrics_path(handle.output).write_text(json.dumps({"step": step}) + "\n")


def observe(handle):
    return connect(handle.connection).observe(handle)


def watch(airflow, handles, seconds):
    """Looks at every run each second, and returns the number of requests."""
    before = len(airflow.requests)
    for _ in range(seconds):
        for handle in handles:
            if airflow.is_up:
                assert observe(handle).state.live
            else:
                with pytest.raises(Unreachable):
                    observe(handle)
        airflow.now += 1
    return len(airflow.requests) - before


@pytest.mark.parametrize(("case", "each_round"), [("running", 1), ("outage", 1), ("retries", 2), ("queued", 3)])
def test_the_requests_grow_rare_and_do_not_grow_with_the_runs(airflow, tmp_path, case, each_round):
    handles = [deployed(airflow, tmp_path, f"run{n}", retries=int(case == "retries")) for n in range(5)]
    for handle in handles:
        if case == "queued":
            airflow.leaders[handle.id]["state"] = "scheduled"
        else:
            record(handle, "running")
    airflow.is_up = case != "outage"
    assert watch(airflow, handles, 100) == 9 * each_round
    assert watch(airflow, handles, 180) == 6 * each_round


def test_without_the_folder_only_the_metrics_are_asked_for_each_run(airflow, tmp_path):
    handles = [deployed(airflow, tmp_path, f"run{n}") for n in range(5)]
    assert watch(airflow, handles, 100) == 9 * (2 + 5)
    assert observe(handles[0]).summary() == "running: step 1"
    airflow.runs[0]["state"] = "success"
    airflow.now += 30
    assert observe(handles[0]).state is State.COMPLETED


def test_progress_and_completion_come_from_the_folder_at_once(airflow, tmp_path):
    handle = deployed(airflow, tmp_path)
    watch(airflow, [handle], 100)
    asked = len(airflow.requests)
    record(handle, "running", step=8)
    assert observe(handle).summary() == "running: step 8"
    record(handle, "completed", step=9)
    assert observe(handle).summary() == "completed: step 9" and len(airflow.requests) == asked
    assert connect(handle.connection).look(handle).status.state is State.COMPLETED


def test_a_failed_try_brings_the_next_question_forward(airflow, tmp_path):
    handle = deployed(airflow, tmp_path)
    watch(airflow, [handle], 100)
    record(handle, "failed")
    assert observe(handle).state is State.RUNNING
    airflow.runs[0]["state"] = "failed"
    airflow.now += 1
    assert observe(handle).state is State.FAILED


@pytest.mark.parametrize("started", [5, 15], ids=["of an earlier DAG run", "of an earlier try"])
def test_a_record_that_a_lost_worker_left_does_not_show_the_run_as_running(airflow, tmp_path, started):
    airflow.now = 10
    handle = deployed(airflow, tmp_path, retries=int(started > 10))
    record(handle, "running", started)
    airflow.leaders[handle.id] |= {"state": "scheduled", "try_number": 2, "scheduled_when": moment(20)}
    assert observe(handle).reason == "waiting for 1 GPU in pool gpus: 8 of 8 are in use"


@pytest.mark.parametrize("by_us", [True, False])
def test_a_run_that_is_submitted_again_is_not_taken_for_its_failed_job(airflow, tmp_path, by_us):
    handle = deployed(airflow, tmp_path)
    watch(airflow, [handle], 60)
    airflow.runs[0]["state"] = "failed"
    airflow.now += 30
    assert observe(handle).state is State.FAILED
    if by_us:
        connect(handle.connection).submit(submission(tmp_path), metadata(handle, number=2))
    else:
        airflow.now += 2
        handle = replace(handle, revision="other")
        airflow.trigger(handle.id, "trainstack-2", json.loads(metadata(handle, number=2).text()))
    assert observe(handle).state is State.RUNNING


def test_a_decision_never_rests_on_an_earlier_answer(airflow, tmp_path):
    handle = deployed(airflow, tmp_path)
    watch(airflow, [handle], 100)
    airflow.runs[0]["state"] = "failed"
    assert observe(handle).state is State.RUNNING
    assert connect(handle.connection).look(handle).status.state is State.FAILED


def warnings_of(wanted):
    said = []
    connect(wanted.handle.connection).dry_run(wanted, said.append, previewing=True)
    return " ".join(said)


def test_airflow_3_0_starts_no_job_and_its_live_ones_are_still_found(airflow, tmp_path):
    airflow.version, wanted = "3.0.6", submission(tmp_path)
    with pytest.raises(TrainstackError, match=r"3\.0\.6 is too old.*Upgrade it to 3\.1"):
        warnings_of(wanted)
    handle = deployed(airflow, tmp_path)
    assert "too old" in warnings_of(wanted) and len(connect(handle.connection).jobs(handle.name)) == 1
    with pytest.raises(TrainstackError, match="too old"):
        connect(handle.connection).stage(wanted, metadata(handle))


CELERY = {"core.executor": "CeleryExecutor"}
WEEK = {"celery_broker_transport_options.visibility_timeout": "604800"}


@pytest.mark.parametrize(
    ("config", "target", "keys", "hours"),
    [
        (CELERY, {}, {}, 24),
        (CELERY, {}, {"time_limit": "25h"}, 24),
        (CELERY, {}, {"time_limit": "23h"}, None),
        (CELERY | WEEK, {}, {"time_limit": "25h"}, None),
        (CELERY | WEEK, {}, {}, 168),
        ({"core.executor": "LocalExecutor"}, {"worker_queue": "gpu"}, {}, None),
        (None, {}, {}, None),
        (None, {"worker_queue": "gpu"}, {}, 24),
        (None, {"worker_queue": "gpu", "visibility_timeout": "48h"}, {"time_limit": "25h"}, None),
        (None, {"visibility_timeout": "6h"}, {"time_limit": "7h"}, 6),
    ],
)
def test_celery_s_timeout_is_warned_of_only_where_there_is_a_sign_of_it(airflow, tmp_path, config, target, keys, hours):
    airflow.config, airflow.providers = config, ["apache-airflow-providers-celery"]
    said = warnings_of(submission(tmp_path, target=target, **keys))
    assert f"visibility timeout of {hours} h" in said if hours else said == ""


def test_a_worker_queue_alone_is_no_sign_of_celery(airflow, tmp_path):
    assert warnings_of(submission(tmp_path, target={"worker_queue": "gpu"})) == ""


@pytest.mark.parametrize(
    ("executor", "broker", "warns"),
    [
        ("CeleryExecutor", "redis://a", True),
        ("CeleryExecutor", "amqp://a", False),
        ("LocalExecutor", "redis://a", False),
    ],
)
def test_a_worker_warns_by_its_own_broker(executor, broker, warns):
    options = {"executor": executor, "broker_url": broker}
    assert bool(warning_on_a_worker(None, lambda _, name: options.get(name))) == warns


def test_the_visibility_timeout_changes_nothing_of_a_deployed_run(tmp_path):
    plain, told = (submission(tmp_path, target=keys).definition for keys in ({}, {"visibility_timeout": "48h"}))
    assert replace(told, request=plain.request) == plain and plain.scheduling.options("airflow") == {}


def test_a_checkout_of_git_sync_is_warned_of(airflow, tmp_path):
    checkout = tmp_path / ".worktrees" / ("0a" * 20)
    checkout.mkdir(parents=True)
    (tmp_path / "repo").symlink_to(checkout)
    assert "git-sync" in warnings_of(submission(tmp_path, target={"dags_folder": str(tmp_path / "repo")}))


def test_the_token_command_is_run_again_only_when_its_token_is_refused(tmp_path, monkeypatch):
    sent, valid = [], {"1"}

    def send(self, method, address, body, token):
        sent.append(token)
        return (200 if token in valid else 401), {}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "_tokens", {})
    monkeypatch.setattr(api.Api, "_send", send)
    monkeypatch.setenv("AIRFLOW_TOKEN_COMMAND", "echo >>runs; wc -l <runs")
    for valid in ({"1"}, {"1"}, {"2"}):  # noqa: B007
        api.Api(URL).call("GET", "dags")
    assert sent == ["1", "1", "1", "2"]
    valid = set()
    with pytest.raises(Unreachable, match="does not accept the token"):
        api.Api(URL).call("GET", "dags")


@pytest.mark.parametrize(
    ("command", "cause"), [("echo s3cr3t; exit 3", "code 3"), ("echo Token: s3cr3t", "nothing else")]
)
def test_a_token_command_that_fails_is_named_and_not_quoted(monkeypatch, command, cause):
    monkeypatch.setattr(api, "_tokens", {})
    monkeypatch.setenv("AIRFLOW_TOKEN_COMMAND", command)
    with pytest.raises(Unreachable, match=cause) as raised:
        api.Api(URL).call("GET", "dags")
    assert "s3cr3t" not in str(raised.value)


def pod_of(folder, pod, **keys):
    target, run = plan_run(folder, "airflow", {"module": "a", "gpus": 2, "airflow": {"pod": pod}, **keys})
    return dag.settings(target, run)["POD"], resource_request(definition_of(target, run)).uncountable


def test_a_pod_gets_the_node_s_resources_beside_what_the_user_wrote(tmp_path):
    own = {"image": "ours:1", "resources": {"limits": {"memory": "9Gi"}}}
    pod, uncountable = pod_of(
        tmp_path, {"spec": {"nodeSelector": {"a": "b"}, "containers": [own]}}, cpus_per_node=4, memory_per_node="1Gi"
    )
    resources = {"requests": {"cpu": "4"}, "limits": {"nvidia.com/gpu": "2", "memory": "9Gi"}}
    container = {"name": "base", "image": "ours:1", "resources": resources}
    assert pod == {"spec": {"nodeSelector": {"a": "b"}, "containers": [container]}} and not uncountable


@pytest.mark.parametrize(
    "containers",
    [
        [{"resources": {"limits": {"nvidia.com/gpu": 8}}}],
        [{"resources": {"limits": {"nvidia.com/mig-1g.5gb": 2}}}],
        [{}, {"name": "other", "resources": {"limits": {"nvidia.com/gpu": 1}}}],
        [{"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}],
    ],
)
def test_a_pod_with_gpus_of_its_own_cannot_be_counted_by_the_policies(tmp_path, containers):
    assert pod_of(tmp_path, {"spec": {"containers": containers}})[1] == "its `pod` may ask for more"


@pytest.mark.parametrize("pod", [{"nodeSelector": {}}, {"spec": "a"}, {"spec": {"containers": ["a"]}}])
def test_what_is_no_pod_is_refused(tmp_path, pod):
    config = {
        "target": {"kind": "airflow", **SETTINGS["airflow"]},
        "runs": {"a": {"module": "a", "airflow": {"pod": pod}}},
    }
    assert "expected a part of a Pod" in errors(plan(tmp_path, config))[0]


def test_the_dag_hands_its_pod_to_the_nodes_tasks_as_the_provider_s_object(tmp_path, monkeypatch):
    tasks = {}

    class Task:
        def __init__(self, **arguments):
            tasks[arguments["task_id"]] = arguments

        def __rshift__(self, other):
            return other

        def __rrshift__(self, other):
            return self

    sdk = SimpleNamespace(DAG=lambda *_, **__: nullcontext(), BaseOperator=Task, BaseSensorOperator=Task)
    generator = SimpleNamespace(PodGenerator=SimpleNamespace(deserialize_model_dict=lambda pod: ("V1Pod", pod)))
    monkeypatch.setitem(sys.modules, "airflow.sdk", sdk)
    monkeypatch.setitem(sys.modules, "airflow.providers.cncf.kubernetes.pod_generator", generator)
    options = {"pod": {}, "task": {"executor_config": {"pod_template_file": "/a.yaml"}}}
    exec(submission(tmp_path, gpus=1, airflow=options).definition.script, {"__file__": "a.py"})
    pod = {"spec": {"containers": [{"name": "base", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}}
    assert tasks["node_0"]["executor_config"] == {"pod_template_file": "/a.yaml", "pod_override": ("V1Pod", pod)}
    assert "executor_config" not in tasks["prepare"]


@pytest.mark.parametrize(("flag", "stops"), [(None, False), ("", False), ("stop", True), (r'"\"stop\""', True)])
def test_a_node_sees_the_request_to_stop_however_the_api_has_encoded_it(flag, stops):
    assert XComs(SimpleNamespace(xcom_pull=lambda **_: flag), 1).stop_requested() == stops


def test_a_list_that_shrinks_between_its_pages_loses_no_item(monkeypatch):
    items = list(range(120))

    def page(self, method, route, limit, offset):
        answer = {"items": items[offset : offset + limit], "total_entries": len(items)}
        items[:] = range(1, 120)
        return answer

    monkeypatch.setattr(Api, "call", page)
    assert list(Api.items(Api.__new__(Api), "dags", "items")) == items
