"""Where pods fit."""

from collections import Counter

from .resources import amounts, finished, requests


def _matches(expression, labels):
    value, values = labels.get(expression["key"]), expression.get("values", [])
    tests = {
        "In": value in values,
        "NotIn": value not in values,
        "Exists": value is not None,
        "DoesNotExist": value is None,
    }
    return tests.get(expression["operator"], True)


def _tolerates(toleration, taint):
    return (
        toleration.get("key", taint["key"]) == taint["key"]
        and toleration.get("effect", taint["effect"]) == taint["effect"]
        and (toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value"))
    )


def _objection(node, free, spec):
    """Models `predicate` in pkg/scheduler/actions/allocate/allocate.go, and a part of the `predicates` plugin."""
    if short := [name for name, amount in sorted(requests(spec).items()) if amount > free[name]]:
        return f"Insufficient {short[0]}"
    labels = node["metadata"].get("labels", {})
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    terms = required["nodeSelectorTerms"] if required else [{}]
    selected = any(all(_matches(each, labels) for each in term.get("matchExpressions", [])) for term in terms)
    if not selected or not spec.get("nodeSelector", {}).items() <= labels.items():
        return "node(s) didn't match Pod's node affinity/selector"
    for taint in node["spec"].get("taints", []):
        tolerated = any(_tolerates(toleration, taint) for toleration in spec.get("tolerations", []))
        if taint["effect"] != "PreferNoSchedule" and not tolerated:
            return f"node(s) had untolerated taint {{{taint['key']}: {taint.get('value', '')}}}"
    return None


class Nodes:
    def __init__(self, nodes, pods):
        self.nodes = {node["metadata"]["name"]: node for node in nodes}
        self.free = {name: amounts(node["status"].get("allocatable")) for name, node in self.nodes.items()}
        self.total = sum(self.free.values(), Counter())
        for pod in pods:
            if pod["spec"].get("nodeName") in self.free and not finished(pod):
                self.take(pod, pod["spec"]["nodeName"])

    def used(self):
        return self.total - sum(self.free.values(), Counter())

    def take(self, pod, name):
        self.free[name].subtract(requests(pod["spec"]))

    def give_back(self, pod, name):
        self.free[name].update(requests(pod["spec"]))

    def find(self, pod):
        """The first node that fits and None, or None and what `FitErrors.Error` in unschedule_info.go says."""
        objections = Counter()
        for name, node in self.nodes.items():
            if not (objection := _objection(node, self.free[name], pod["spec"])):
                return name, None
            objections[objection] += 1
        reasons = ", ".join(f"{count} {objection}" for objection, count in objections.items())
        return None, f"0/{len(self.nodes)} nodes are unavailable: {reasons}."
