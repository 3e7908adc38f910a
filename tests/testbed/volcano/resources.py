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
        if name == "memory" and amount and not amount % 2**power:
            return f"{int(amount) >> power}{suffix}"
    return str(int(amount))


def requests(pod_spec):
    """What a pod takes. A limit without a request counts as one, as the API server has it."""

    def of(container):
        resources = container.get("resources", {})
        return amounts(resources.get("limits", {}) | resources.get("requests", {}))

    sidecars, peak = Counter(), Counter()
    for container in pod_spec.get("initContainers", []):
        peak |= sidecars + of(container)
        if container.get("restartPolicy") == "Always":
            sidecars += of(container)
    return (sum(map(of, pod_spec["containers"]), sidecars) | peak) + Counter(pods=1)


def above(wanted, limit):
    """The resources that `limit` names, and of which more is wanted."""
    return sorted(name for name in limit if wanted[name] > limit[name])


def finished(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")
