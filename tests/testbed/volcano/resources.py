"""Amounts of resources, as Counters from a resource's name to a Decimal."""

from collections import Counter

from kubernetes.utils import parse_quantity


def amounts(quantities):
    return Counter({name: parse_quantity(quantity) for name, quantity in (quantities or {}).items()})


def quantities(amounts):
    return {name: _quantity(name, amount) for name, amount in amounts.items()}


def _quantity(name, amount):
    if amount != int(amount):
        return f"{int(amount * 1000)}m"
    for power, suffix in ((40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")):
        if name.endswith("memory") and amount and not amount % 2**power:
            return f"{int(amount) >> power}{suffix}"
    return str(int(amount))


def _of_pod(pod_spec, side):
    def of(container):
        return amounts(container.get("resources", {}).get(side))

    sidecars, peak = Counter(), Counter()
    for container in pod_spec.get("initContainers", []):
        peak |= sidecars + of(container)
        if container.get("restartPolicy") == "Always":
            sidecars += of(container)
    return sum(map(of, pod_spec["containers"]), sidecars) | peak


def requests(pod_spec):
    """Models `GetPodResourceRequest` in pkg/scheduler/api/pod_info.go."""
    return _of_pod(pod_spec, "requests") + Counter(pods=1)


def quota_usage(pod_spec):
    """Models `GetPodQuotaUsage` in pkg/controllers/util/util.go, which uses a ResourceQuota's names.

    It is given a template, in which no limit has been copied to a missing request yet. Such a limit reserves nothing.
    """
    usage = requests(pod_spec) + Counter({"count/pods": 1})
    usage.update({f"requests.{name}": amount for name, amount in _of_pod(pod_spec, "requests").items()})
    limits = _of_pod(pod_spec, "limits")
    return usage + Counter({f"limits.{name}": limits[name] for name in ("cpu", "memory", "ephemeral-storage")})


def schedulable(usage):
    """Models `NewResource` in pkg/scheduler/api/resource_info.go, which drops a ResourceQuota's names."""
    return Counter({name: usage[name] for name in usage if not name.startswith(("requests.", "limits.", "count/"))})


def short_of(wanted, used, limit):
    """The wanted resources that do not fit. Models `LessEqualWithDimensionAndResourcesName` in resource_info.go."""
    return [name for name in sorted(+wanted) if name != "pods" and wanted[name] + used[name] > limit[name]]


def finished(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")
