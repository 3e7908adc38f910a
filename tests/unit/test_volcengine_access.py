"""What Volcengine's scheduler does with few rights, with the queue that it is given, and behind a proxy."""

import socket

import pytest

from tests.harness.volcengine_client import client as client
from tests.testbed.volcengine.access import Policy
from tests.unit.stacks import errors
from trainstack.common.checks import Caution
from trainstack.common.errors import Denied, TrainstackError, Unreachable
from trainstack.runs.model import Submission
from trainstack.runs.status import State
from trainstack.targets import connect
from trainstack.targets.volcengine import api
from trainstack.targets.volcengine.doctor import checks
from trainstack.targets.volcengine.payload import create_job_body

LEAST = {"CreateJob", "ListJobs", "StopJob"}
SLEEPS = {"command": ["sleep", "60"]}


def look(job):
    return connect(job.handle.connection).look(job.handle).status


@pytest.mark.parametrize(
    ("policy", "target"),
    [
        (Policy(LEAST), {}),
        (Policy(LEAST, denied={"DryRun"}), {}),
        (Policy(project="vision"), {"project": "vision", "project_only": True}),
    ],
)
def test_few_rights_take_a_run_from_preview_to_destroy(client, policy, target):
    client.service.policy = policy
    definition = client.define(target, **SLEEPS)
    client.runs.preview(None, definition)
    connect(definition.connection).prepare()
    client.service.inject("CreateJob", "drop")
    client.up(definition)
    job = client.up(definition)  # As after an `up` that was killed before it recorded the job.
    client.await_states("Running")
    assert look(job).state is State.RUNNING
    client.runs.clear_stack(definition.connection, definition.stack, definition.ledger, ())
    assert all(each["Status"]["State"] == "Stopped" for each in client.service.jobs.values())
    assert len(client.sent("CreateJob")) == 1


def test_with_few_rights_a_failed_run_is_followed_through_its_retry(client):
    client.service.policy = Policy(LEAST)
    elsewhere = {"local_paths": {str(client.service.folder): "/not-mounted"}}
    job = client.up(client.define(elsewhere, command=["false"], retries=1, volcengine={"retry_interval": 2}))
    client.await_states("Failed")
    assert look(job).state is State.QUEUED
    client.await_states("Failed", "Failed")
    assert look(job).state is State.FAILED


@pytest.mark.parametrize(
    ("target", "fix"), [({"queue": "shared"}, "Give the queue's id"), ({"zone": None}, "Set `target.zone`")]
)
def test_what_only_the_list_of_queues_could_tell_is_asked_for(client, target, fix):
    client.service.policy = Policy(LEAST)
    with pytest.raises(TrainstackError, match=f"ml_platform:ListResourceQueues.*{fix}"):
        client.runs.preview(None, client.define(target))


def test_skipped_checks_are_told(client):
    client.service.policy = Policy(LEAST, denied={"DryRun"})
    client.runs.preview(None, client.define())
    told = " ".join(client.warnings)
    assert "Skipped: the check of the queue's quota" in told and "Skipped: Volcengine's dry run" in told
    stack = client.plan()
    with pytest.raises(Caution, match="ListResourceQueues"):
        next(check for check in checks(stack.target, stack) if check.name == "queues").probe()


def test_a_live_job_is_not_stopped_for_one_that_may_be_denied(client):
    job = client.up(client.define(**SLEEPS))
    client.await_states("Running")
    client.service.policy = Policy(denied={"CreateJob"})
    with pytest.raises(Denied, match="ml_platform:CreateJob"):
        client.up(client.define(command=["sleep", "61"]), job)
    assert client.sent("StopJob") == []


def test_a_denied_list_is_never_read_as_a_job_that_is_gone(client):
    job = client.up(client.define(**SLEEPS))
    client.service.policy = Policy(project="vision")
    for act in (look, client.runs.delete, lambda job: client.up(job.definition)):
        with pytest.raises(Denied, match=r"ml_platform:ListJobs.*project_only"):
            act(job)
    assert len(client.sent("CreateJob")) == 1


def test_a_denied_stop_is_an_error(client):
    job = client.up(client.define(**SLEEPS))
    client.service.policy = Policy(LEAST - {"StopJob"})
    with pytest.raises(Denied, match="ml_platform:StopJob"):
        client.runs.delete(job)


def test_a_job_in_another_project_is_not_taken_for_lost(client):
    job = client.up(client.define({"project": "vision", "project_only": True}, **SLEEPS))
    with pytest.raises(Unreachable, match="submitted on project vision"):
        client.up(client.define({"project": "speech", "project_only": True}, **SLEEPS), job)
    client.up(client.define({"project": "speech"}, **SLEEPS), job)
    assert len(client.sent("CreateJob")) == 1
    assert "`project`" in errors(client.plan({"project_only": True}))[0]
    other = {"volcengine": {"request": {"ProjectName": "speech"}}}
    assert "would not be found" in errors(client.plan({"project": "vision", "project_only": True}, **other))[0]


def test_a_project_alone_leaves_the_stored_connection_as_it_was(client):
    assert client.define({"project": "vision"}).connection.values.keys() == {"kind", "region", "endpoint", "paths"}


def test_the_default_instance_type_gives_way_to_one_that_the_queue_holds(client):
    machines = [{"InstanceTypeId": "ml.hpcpni2l.28xlarge", "Count": 2, "ZoneId": client.service.zone}]
    queue = {"Name": "hpc", "ResourceGroupId": client.service.prepaid_group, "ComputeResources": machines}
    connect(client.define().connection).api.call("CreateResourceQueue", queue)
    definition = client.define({"queue": "hpc"}, gpus=8, gpu_type="A800")
    client.up(definition)
    (role,) = client.sent("CreateJob")[0]["ResourceConfig"]["Roles"]
    assert role["Resource"]["InstanceTypeId"] == "ml.hpcpni2l.28xlarge"
    assert definition.scheduling.options("volcengine")["instance_type"] == "ml.pni2l.28xlarge"

    # Neither a type that the stack names, nor the number of GPUs that the policies judged, is changed.
    for run in ({"gpus": 8, "volcengine": {"instance_type": "ml.pni2l.28xlarge"}}, {"gpus": 1, "gpu_type": "A800"}):
        client.warnings.clear()
        with pytest.raises(TrainstackError, match=r"no machines for ml\.pni2l"):
            client.runs.preview(None, client.define({"queue": "hpc"}, name="b", **run))
        assert any("holds only ml.hpcpni2l.28xlarge" in each for each in client.warnings)


def test_no_proxy_is_honoured(client, monkeypatch):
    monkeypatch.setattr(api, "_PAUSES_SECONDS", ())
    scheduler = connect(client.define().connection)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        api._client.cache_clear()
        with pytest.raises(Unreachable):
            scheduler.prepare()
        monkeypatch.setenv("NO_PROXY", "example.com,127.0.0.1")
        api._client.cache_clear()
        assert scheduler.list_jobs(None) == []


def test_a_tos_mount_gets_the_role_in_place_of_temporary_keys(client, monkeypatch):
    bucket = {"Type": "Tos", "MountPath": "/tos", "Config": {"Tos": {"Bucket": "corpora"}}}
    definition = client.define(volcengine={"request": {"StorageConfig": {"Storages": [bucket]}}})
    submission = Submission(definition, definition.handle(), "")
    assert create_job_body(submission)["StorageConfig"]["Credential"]["AccessKey"] == client.service.access_key
    monkeypatch.setenv("VOLCENGINE_SESSION_TOKEN", "temporary")
    assert create_job_body(submission)["StorageConfig"]["Credential"] == {"UseServiceLinkedRole": True}
