"""The Volcengine stand-in, driven by the real SDK."""

import os
import time

import psutil
import pytest
import urllib3
from volcenginesdkcore import ApiClient, Configuration, UniversalApi, UniversalInfo
from volcenginesdkcore.rest import ApiException
from volcenginesdkmlplatform20240701 import GetJobRequest, MLPLATFORM20240701Api

from tests.testbed.volcengine.service import Service


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("VOLCENGINE_ECS_METADATA_DISABLED", "true")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Service(tmp_path / "vepfs") as running:
        yield running


def client(service, secret_key=None):
    settings = Configuration()
    settings.ak, settings.sk = service.access_key, secret_key or service.secret_key
    settings.host, settings.region, settings.auto_retry = service.endpoint, service.region, False
    return ApiClient(settings)


def call(service, action, secret_key=None, **body):
    name, version = ("vepfs", "2022-01-01") if "File" in action else ("ml_platform", "2024-07-01")
    info = UniversalInfo(method="POST", service=name, version=version, action=action, content_type="application/json")
    return UniversalApi(client(service, secret_key)).do_call(info, body)


def refused(service, action, text, **body):
    with pytest.raises(ApiException) as caught:
        call(service, action, **body)
    assert text in f"{caught.value.reason} {caught.value.body}"
    return caught.value.status


def job(service, command="true", replicas=1, mount=None, **resources):
    resource = {"Type": "Preset", "ZoneId": service.zone, "InstanceTypeId": "ml.pni2.28xlarge"}
    roles = [{"Name": "worker", "Replicas": replicas, "Resource": resource}]
    storage = {
        "Type": "Vepfs",
        "MountPath": mount or str(service.folder),
        "Config": {"Vepfs": {"Id": service.vepfs_id}},
    }
    return {
        "Name": "train",
        "ResourceConfig": {"ResourceQueueId": service.queue_id, "Roles": roles} | resources,
        "RuntimeConfig": {"Command": command, "Framework": "PyTorch", "Image": {"Type": "Public", "Url": "python"}},
        "StorageConfig": {"Storages": [storage]},
    }


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def reach(service, identifier, state):
    until(lambda: service.jobs[identifier]["Status"]["State"] == state)


def test_bad_requests_are_refused(service):
    good = job(service)
    assert refused(service, "ListJobs", "SignatureDoesNotMatch", secret_key="wrong") == 401
    refused(service, "CreateJob", "Tags is not a field", **good, Tags=[])
    refused(service, "CreateJob", "must be int", **job(service, Priority="4"))
    refused(service, "CreateJob", "2, 4 or 6", **job(service, Priority=5))
    refused(service, "CreateJob", "AccessDenied", **job(service, mount="/mnt/elsewhere"))
    refused(service, "ListJobs", "page_size", PageSize=5)
    refused(service, "GetJob", "MissingParameter")
    refused(service, "CreateResourceGroup", "would place an order", Name="more", ChargeType="PrePaid")
    assert len({refused(service, "CreateJob", "DryRunOperation", **good, DryRun=True) for _ in range(3)}) == 3
    assert not service.jobs


def test_replicas_run_once_their_queue_has_room(service):
    command = 'echo "$MLP_ROLE_INDEX/$MLP_WORKER_NUM $MLP_WORKER_GPU ${PYTEST_CURRENT_TEST-clean}"'
    identifier = call(service, "CreateJob", **job(service, command, replicas=3))["Id"]
    status = MLPLATFORM20240701Api(client(service)).get_job(GetJobRequest(id=identifier)).status
    assert (status.state, "GPU quota" in status.message) == ("Queueing", True)
    refused(service, "DeleteJob", "NotInTerminalState", Id=identifier)
    refused(service, "DeleteResourceQueue", "ResourceInUse", Id=service.queue_id)
    call(service, "ModifyJobPriority", Id=identifier, Priority=6)
    call(service, "UpdateResourceQueue", Id=service.queue_id, Quota={"Gpu": 24})
    reach(service, identifier, "Completed")
    assert service.output(identifier) == [f"{index}/3 8 clean\n" for index in range(3)]
    assert call(service, "ListJobs", Priority=6)["TotalCount"] == 1


def test_a_failure_stops_the_other_replica_and_is_retried(service):
    body = job(service, '[ "$MLP_ROLE_INDEX" = 0 ] && exec sleep 60; exit 3', replicas=2)
    first = call(service, "CreateJob", **body, RetryConfig={"MaxRetryTimes": 1, "Triggers": ["Failed"]})["Id"]
    until(lambda: service.jobs[first]["LatestRetriedId"])
    second = service.jobs[first]["LatestRetriedId"]
    reach(service, second, "Failed")
    assert (service.jobs[second]["InitialId"], service.jobs[second]["Status"]["RetriedTimes"]) == (first, 1)
    instances = call(service, "ListJobInstances", JobId=first)["Items"]
    assert {each["Index"]: each["Status"]["ExitCode"] for each in instances} == {"0": 143, "1": 3}


@pytest.mark.parametrize("ending", ["stop", "limit", "reclaim", "forget"])
def test_no_process_outlives_its_job(service, ending):
    identifier = call(service, "CreateJob", **job(service, "(setsid sleep 60 & echo $!); exec sleep 60"))["Id"]
    until(lambda: any(service.output(identifier)))
    orphan = psutil.Process(int(service.output(identifier)[0]))
    if ending == "stop":
        call(service, "StopJob", Id=identifier)
    elif ending == "limit":
        call(service, "UpdateJob", Id=identifier, ResourceConfig={"MaxRuntimeSeconds": 1})
    else:
        getattr(service, ending)()
    until(lambda: not service.jobs or service.jobs[identifier]["Status"]["State"] == "Stopped")
    assert not orphan.is_running()


def test_faults_lag_and_pages(service):
    body = job(service, replicas=3)
    service.inject("CreateJob", "throttle", "error", "drop")
    refused(service, "CreateJob", "DryRunOperation", **body, DryRun=True)
    assert [refused(service, "CreateJob", "", **body) for _ in range(2)] == [429, 500]
    with pytest.raises(urllib3.exceptions.HTTPError):
        call(service, "CreateJob", **body)
    assert len(service.jobs) == 1
    with service.outage():
        assert refused(service, "ListJobs", "") == 503
    for _ in range(10):
        call(service, "CreateJob", **body)
    assert len(call(service, "ListJobs", PageNumber=2)["Items"]) == 1
    service.list_lag_seconds = 60
    assert call(service, "ListJobs")["Items"] == []


def test_a_prepaid_queue_takes_instances_from_its_group(service):
    queue = {"Name": "team", "ResourceGroupId": service.prepaid_group}
    refused(service, "CreateResourceQueue", "ComputeResources is required", **queue, Quota={"Gpu": 8})
    instances = [{"InstanceTypeId": "ml.pni2l.7xlarge", "Count": 3, "ZoneId": service.zone}]
    identifier = call(service, "CreateResourceQueue", **queue, ComputeResources=instances)["Id"]
    [listed] = call(service, "ListResourceQueues", NameContains="tea")["Items"]
    assert listed["QuotaCapability"]["GpuCount"] == 6
    group = call(service, "GetResourceGroup", Id=service.prepaid_group)
    assert group["ResourceAllocated"]["ComputeResources"] == instances
    assert call(service, "GetInstanceType", Id="ml.pni2l.7xlarge") in call(service, "ListInstanceTypes")["Items"]
    call(service, "DeleteResourceQueue", Id=identifier)
    refused(service, "GetResourceQueue", "ResourceNotFound", Id=identifier)


def test_a_fileset_passes_through_its_states(service):
    where = {"FileSystemId": service.vepfs_id}
    refused(service, "CreateFileset", "ends with /", **where, FilesetName="runs", FilesetPath="/runs")
    identifier = call(service, "CreateFileset", **where, FilesetName="runs", FilesetPath="/runs/")["FilesetId"]
    until(lambda: service.filesets[identifier]["Status"] == "Running")
    call(service, "SetFilesetQuota", **where, FilesetId=identifier, CapacityLimit=100)
    until(lambda: service.filesets[identifier]["Status"] == "Running")
    [found] = call(service, "DescribeFilesets", **where, Filters=[{"Key": "FilesetId", "Value": identifier}])[
        "Filesets"
    ]
    assert (found["CapacityLimit"], (service.folder / "runs").is_dir()) == (100, True)
    call(service, "DeleteFileset", **where, FilesetId=identifier)
    until(lambda: not service.filesets)
