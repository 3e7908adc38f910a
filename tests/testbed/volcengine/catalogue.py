"""The one zone and its instance types."""

from tests.testbed.volcengine.protocol import check, contains, find, required

REGION = "cn-beijing"
ZONE = "cn-beijing-a"
A800, A100, H20 = "NVIDIA-A800-SXM4-80GB", "Tesla-A100-80G", "NVIDIA-H20-SXM5-96GB"

# Family, GPU type and, by size: GPUs, vCPUs, GiB. The A800 types' vCPUs and the hpcg1v's all but count are guesses.
_EIGHTY_GB = {3: (1, 14, 245), 7: (2, 28, 490), 14: (4, 56, 980), 28: (8, 112, 1960)}
_NO_GPU = {size: (0, 4 * size, 16 * size) for size in (8, 12, 16, 24, 48)}
_FAMILIES = [
    ("ml.pni2l", A800, _EIGHTY_GB),
    ("ml.hpcpni2l", A800, {28: (8, 112, 1960)}),
    ("ml.pni2", A100, _EIGHTY_GB),
    ("ml.hpcpni2", A100, {28: (8, 112, 1960)}),
    ("ml.pni3ln", H20, {4: (1, 16, 224), 8: (2, 32, 448), 17: (4, 68, 952), 35: (8, 140, 1960)}),
    ("ml.pni3ln", H20, {5: (1, 20, 200), 11: (2, 44, 440), 22: (4, 88, 880), 45: (8, 180, 1960)}),
    ("ml.hpcpni3ln", H20, {45: (8, 180, 1960)}),
    ("ml.hpcg1v", "Tesla-V100", {21: (8, 84, 336)}),
    ("ml.g3i", "", _NO_GPU),
    ("ml.g3a", "", _NO_GPU),
]
INSTANCE_TYPES = {
    f"{family}.{size}xlarge": {
        "Id": f"{family}.{size}xlarge",
        "Family": family,
        "GpuType": gpu_type,
        "GpuCount": gpus,
        "Cpu": cpus,
        "MemoryMiB": memory * 1024,
        "PriceByHour": 10.0 * gpus + 0.25 * cpus,  # Made up.
        "RdmaEniCount": 4 if family.startswith("ml.hpc") else 0,
        "ZoneInfo": [{"ZoneId": ZONE, "SupportStatus": "Valid"}],
    }
    for family, gpu_type, sizes in _FAMILIES
    for size, (gpus, cpus, memory) in sizes.items()
}


def check_zone(document, where):
    zone = required(document, "ZoneId", where)
    check(zone == ZONE, f"{where}ZoneId: the zone {zone} is not available")


def preset(document, where=""):
    """What one instance of the document's InstanceTypeId has, in the shape of a flexible claim."""
    name = required(document, "InstanceTypeId", where)
    check(name in INSTANCE_TYPES, f"{where}InstanceTypeId: there is no instance type {name}")
    found = INSTANCE_TYPES[name]
    return {key: found[key] for key in ("Cpu", "GpuCount", "GpuType")} | {"MemoryGiB": found["MemoryMiB"] / 1024}


def claim(resource, where=""):
    """What one replica of a role takes."""
    kind = required(resource, "Type", where)
    check(kind in ("Preset", "Flexible"), f"{where}Type must be Preset or Flexible")
    check_zone(resource, where)
    if kind == "Preset":
        check("FlexibleResourceClaim" not in resource, f"{where}FlexibleResourceClaim needs the type Flexible")
        return preset(resource, where)
    check("InstanceTypeId" not in resource, f"{where}InstanceTypeId needs the type Preset")
    asked = {"Cpu": 0, "MemoryGiB": 0, "GpuCount": 0, "GpuType": ""} | required(
        resource, "FlexibleResourceClaim", where
    )
    check(asked["Cpu"] > 0 and asked["MemoryGiB"] > 0, f"{where}FlexibleResourceClaim needs Cpu and MemoryGiB")
    check(0 <= asked["GpuCount"] <= 8, f"{where}FlexibleResourceClaim.GpuCount must be from 0 to 8")
    return asked


def total(claims):
    """Adds (count, claim) pairs up to a quota block."""
    block, by_type = {"Cpu": 0, "MemoryGiB": 0, "GpuCount": 0}, {}
    for count, each in claims:
        for key in block:
            block[key] += count * each[key]
        if each["GpuCount"] and each["GpuType"]:
            by_type[each["GpuType"]] = by_type.get(each["GpuType"], 0) + count * each["GpuCount"]
    return block | {"GpuCountInfos": [{"GpuType": name, "Count": count} for name, count in by_type.items()]}


def demand(*jobs):
    return total((role["Replicas"], claim(role["Resource"])) for job in jobs for role in job["ResourceConfig"]["Roles"])


def get_instance_type(body):
    return find(INSTANCE_TYPES, body["Id"], "instance type")


def list_instance_types(body):
    if body.get("ZoneId", ZONE) != ZONE or body.get("SupportStatus") == "Deprecated":
        return {"Items": []}
    return {"Items": [each for name, each in INSTANCE_TYPES.items() if contains(name, body.get("NameContains", ""))]}
