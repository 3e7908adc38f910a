"""The rules for a job that the SDK's models leave to the server."""

import re
from pathlib import PurePosixPath

from tests.testbed.volcengine import catalogue
from tests.testbed.volcengine.protocol import check, check_name_and_description, check_priority, find, required

IMAGE_TYPES = ("Prebuild", "VolcEngine", "Public", "Custom")
TRIGGERS = (
    "Failed",
    "InstanceReclaimed",
    "MachineFailure",
    "PythonDetectionFailed",
    "LogDetectionFailed",
    "VecclHangDetectionFailed",
)


def check_changeable(body):
    """The fields that CreateJob and UpdateJob share."""
    check_name_and_description(body)
    resources, retry = body.get("ResourceConfig", {}), body.get("RetryConfig", {})
    check_priority(resources.get("Priority"))
    for key in ("MaxRuntimeSeconds", "HoldingTimeSeconds", "MaxRetryTimes", "IntervalSeconds"):
        check((resources | retry).get(key, 0) >= 0, f"{key} cannot be negative")
    for trigger in retry.get("Triggers", []):
        check(trigger in TRIGGERS, f"RetryConfig.Triggers: {trigger} is not one of {TRIGGERS}")


def check_variable_sizes(body, limit):
    for index, variable in enumerate(body.get("RuntimeConfig", {}).get("Envs", [])):
        check(len(variable.get("Value", "")) <= limit, f"The parameter RuntimeConfig.Envs.{index}.Value is invalid")


def admit(body, queues, vepfs):
    """Returns the job's queue."""
    check_changeable(body)
    resources, runtime = required(body, "ResourceConfig"), required(body, "RuntimeConfig")
    plan = resources.get("ResourceReservationPlanId")
    check(not plan, f"The reservation plan {plan} does not exist", "ResourceNotFound")
    queue = find(queues.documents, required(resources, "ResourceQueueId", "ResourceConfig."), "queue")
    _check_runtime(runtime)
    _check_roles(required(resources, "Roles", "ResourceConfig."), runtime["Framework"], queue)
    _check_storage(body.get("StorageConfig", {}), vepfs)
    return queue


def _check_roles(roles, framework, queue):
    offered = [each["GpuType"] for each in queue["QuotaCapability"].get("GpuCountInfos", [])]
    for role in roles:
        required(role, "Name", "Roles.")
        check(required(role, "Replicas", "Roles.") > 0, "Roles.Replicas must be positive")
        wanted = catalogue.claim(required(role, "Resource", "Roles."), "Roles.Resource.")["GpuType"]
        if wanted and queue["ChargeType"] == "PrePaid":
            check(wanted in offered, f"The queue has no GPUs of the type {wanted}")
            _check_family(role["Resource"], queue)
    names = [role["Name"] for role in roles]
    check(len(set(names)) == len(names), "Two roles have the same name")
    check(framework != "PyTorch" or names == ["worker"], "A PyTorch job has one role, worker")


def _check_family(resource, queue):
    """A prepaid queue is made of machines, and a job gets a share of one. That the service refuses so is inferred."""
    if name := resource.get("InstanceTypeId"):
        held = {catalogue.INSTANCE_TYPES[each["InstanceTypeId"]]["Family"] for each in queue["ComputeResources"]}
        check(catalogue.INSTANCE_TYPES[name]["Family"] in held, f"The queue has no machines for {name}")


def _check_runtime(runtime):
    for key in ("Command", "Framework", "Image"):
        required(runtime, key, "RuntimeConfig.")
    image, variables = runtime["Image"], runtime.get("Envs", [])
    check(required(image, "Type", "Image.") in IMAGE_TYPES, f"Image.Type must be one of {IMAGE_TYPES}")
    required(image, "Url", "Image.")
    if "Credential" in image:
        for key in ("RegistryUsername", "RegistryToken"):
            required(image["Credential"], key, "Image.Credential.")
    check("Code" not in runtime, "RuntimeConfig.Code names no uploaded snapshot")
    check(len(variables) <= 20, f"RuntimeConfig.Envs has {len(variables)} entries, but takes at most 20")
    names = [required(variable, "Name", "Envs.") for variable in variables]
    for name in names:
        check(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name), f"Envs: {name} is not a valid name")
        check(names.count(name) == 1, f"Envs: {name} is given twice")


def _check_storage(config, vepfs):
    storages, credential = config.get("Storages", []), config.get("Credential")
    check(len(storages) <= 10, f"StorageConfig.Storages has {len(storages)} entries, but takes at most 10")
    check(0 <= config.get("SidecarMemoryRatio", 0) <= 1, "SidecarMemoryRatio must be from 0 to 1")
    if credential is not None and not credential.get("UseServiceLinkedRole"):
        for key in ("AccessKey", "SecretAccessKey"):
            required(credential, key, "StorageConfig.Credential.")
    mounted = set()
    for storage in storages:
        kind, path = required(storage, "Type", "Storages."), PurePosixPath(required(storage, "MountPath", "Storages."))
        check(path.is_absolute(), f"The mount path {path} is not absolute")
        check(path not in mounted, f"The mount path {path} is given twice")
        mounted.add(path)
        check(list(required(storage, "Config", "Storages.")) == [kind], f"Storages.Config must hold {kind} alone")
        source = storage["Config"][kind]
        if kind == "Vepfs":
            directory = vepfs.directory(required(source, "Id", "Vepfs."), source.get("SubPath", ""))
            check(path == directory, f"This directory can be mounted only at {directory}, not {path}", "AccessDenied")
        elif kind == "Tos":
            required(source, "Bucket", "Tos.")
        elif kind == "Nas":
            check(source.get("Addr") or source.get("Id"), "Nas.Addr or Nas.Id is required", "MissingParameter")
