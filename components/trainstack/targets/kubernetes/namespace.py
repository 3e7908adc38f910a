"""What a namespace demands of a pod: its Pod Security level, its LimitRanges and its ResourceQuotas."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from trainstack.common.errors import TrainstackError
from trainstack.runs.scheduler import Warn
from trainstack.targets.kubernetes.api import Api, path_of
from trainstack.targets.kubernetes.names import Object, amount, parse_quantity, quantity
from trainstack.targets.kubernetes.objects import JobRequest, container

_KEYS = {"cpu": "`cpus_per_node`", "memory": "`memory_per_node`"}
_RESTRICTED_VOLUMES = {
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
}


@dataclass(frozen=True)
class NamespaceLimits:
    name: str
    ranges: Sequence[Object]
    """The items of its LimitRanges that are about containers or pods."""
    quotas: Sequence[Object]
    """The `hard` limits of its ResourceQuotas. One with a scope may not apply to a pod, and is left out."""

    @classmethod
    def read(cls, api: Api, name: str) -> Self:
        ranges = [
            item for each in api.items(path_of("v1", "limitranges", name)) for item in each["spec"].get("limits") or ()
        ]
        quotas = [each["spec"] for each in api.items(path_of("v1", "resourcequotas", name))]
        return cls(
            name,
            [item for item in ranges if item["type"] in ("Container", "Pod")],
            [each.get("hard", {}) for each in quotas if not each.keys() & {"scopes", "scopeSelector"}],
        )

    def _bound(self, key: str, resource: str) -> Decimal | None:
        """The tightest of the LimitRanges' `min`, `max`, `default`, `defaultRequest` or `maxLimitRequestRatio`."""
        found = [parse_quantity(item[key][resource]) for item in self.ranges if resource in item.get(key, {})]
        return (max if key == "min" else min)(found, default=None)

    def _defaults(self, key: str) -> Object:
        """What the LimitRanges give a container that does not say: its `default` limits, or its `defaultRequest`."""
        return {name: value for item in self.ranges for name, value in item.get(key, {}).items()}

    def _quota(self, side: str, resource: str) -> Decimal | None:
        names = [f"{side}.{resource}", *([resource] if side == "requests" else [])]
        return min((parse_quantity(hard[name]) for hard in self.quotas for name in names if name in hard), default=None)

    def fit_cpus(self, request: JobRequest) -> None:
        """Gives the job's container the CPU request and limit without which the namespace would refuse it.

        Elsewhere a pod has no CPU limit, since that would only keep it from CPUs that are idle.
        """
        node, default = container(request["pod"]), self._bound("default", "cpu")
        requests, limits = (dict(node.get("resources", {}).get(side, {})) for side in ("requests", "limits"))
        most, ratio = self._bound("max", "cpu"), self._bound("maxLimitRequestRatio", "cpu")
        needs_limit = any(each is not None for each in (self._quota("limits", "cpu"), most, ratio))
        needs_request = needs_limit or self._quota("requests", "cpu") is not None
        if "cpu" in limits or ("cpu" not in requests and (default or not needs_request)):
            return
        asked = parse_quantity(requests.setdefault("cpu", str(request["manifest"]["processes_per_node"])))
        highest = min(most or Decimal(math.inf), asked * ratio if ratio else Decimal(math.inf))
        fits_without_limit = asked <= default <= highest if default else not needs_limit
        if not fits_without_limit:
            limits["cpu"] = quantity(f"{max(asked, min(Decimal(math.ceil(asked)), highest)):f}")
        node["resources"] = node.get("resources", {}) | {"requests": requests} | ({"limits": limits} if limits else {})

    def check(self, request: JobRequest, warn: Warn) -> None:
        """Raises if the namespace would never take the job's pods."""
        resources, nodes = container(request["pod"]).get("resources", {}), request["manifest"]["nodes"]
        own_limits = resources.get("limits", {})
        own_requests = own_limits | resources.get("requests", {})
        limits, requests = own_limits, own_requests
        if not request.get("runtime"):  # A named runtime may have resources of its own.
            limits, requests = self._defaults("default") | limits, self._defaults("defaultRequest") | requests
        for hard in self.quotas:
            if nodes > (most_pods := min(parse_quantity(hard.get(name, nodes)) for name in ("pods", "count/pods"))):
                cause = f"The run needs {nodes} pods, and a ResourceQuota allows {most_pods}"
                self._refuse(cause, "Ask for fewer nodes, or for more quota")
        for side, amounts in (("requests", requests), ("limits", limits)):
            for name, each in ((name, parse_quantity(written)) for name, written in amounts.items()):
                least, most, quota = self._bound("min", name), self._bound("max", name), self._quota(side, name)
                needs = f"A pod {side.replace('limits', 'is limited to')} {amount(name, each)}"
                if most is not None and each > most:
                    self._refuse(f"{needs}, and a LimitRange allows at most {amount(name, most)}", "Ask for less")
                if least is not None and each < least:
                    self._refuse(f"{needs}, and a LimitRange demands at least {amount(name, least)}", "Ask for more")
                if quota is not None and nodes * each > quota:
                    total = f"The run needs {amount(name, nodes * each)} ({nodes} x {amount('', each).strip()})"
                    self._refuse(
                        f"{total}, and the ResourceQuota is {amount(name, quota)}", "Ask for less, or for more quota"
                    )
        if not request.get("runtime"):
            self._check_unnamed(own_requests, own_limits, warn)

    def _check_unnamed(self, requests: Object, limits: Object, warn: Warn) -> None:
        """What comes of the resources that the run does not ask for."""
        for name, key in _KEYS.items():
            if name not in requests and (default := self._bound("default", name)):
                cause = f"A LimitRange of namespace {self.name} limits a pod to {amount(name, default)}"
                warn(f"{cause}, unless its run sets {key}.")
        has_limit = "memory" in limits or self._bound("default", "memory")
        has_request = has_limit or "memory" in requests or self._bound("defaultRequest", "memory")
        if (self._quota("limits", "memory") and not has_limit) or (
            self._quota("requests", "memory") and not has_request
        ):
            self._refuse("A ResourceQuota counts memory, and the run asks for none", f"Set {_KEYS['memory']}")

    def _refuse(self, cause: str, fix: str) -> None:
        raise TrainstackError(f"{cause}, so the run could never start in namespace {self.name}. {fix}.")


def check_pod_security(namespace: Object, request: JobRequest) -> None:
    """Raises for the violations that a run's keys can cause. `status` shows any others, once a pod is refused."""
    level = namespace["metadata"].get("labels", {}).get("pod-security.kubernetes.io/enforce")
    may_be_exempt = "runtimeClassName" in request["pod"]  # A cluster may exempt a runtime class from the rules.
    if level not in ("baseline", "restricted") or may_be_exempt:
        return
    if found := list(dict.fromkeys(_violations(request, level == "restricted"))):
        start = f"Namespace {namespace['metadata']['name']} enforces the Pod Security level `{level}`"
        raise TrainstackError(f"{start}, and would refuse the run's pods. {' '.join(found)}")


def _violations(request: JobRequest, is_restricted: bool) -> Iterator[str]:
    pod = request["pod"]
    if pod.get("hostNetwork"):
        yield "Remove `kubernetes.host_network`."
    for kind in (key for volume in pod.get("volumes", []) for key in volume if key != "name"):
        if kind == "hostPath" or (is_restricted and kind not in _RESTRICTED_VOLUMES):
            yield f"Mount a storage of kind `pvc` instead of the one of kind `{kind.removesuffix('Path')}`."
    context = pod.get("securityContext", {}) | container(pod).get("securityContext", {})
    is_unprivileged = context.get("runAsNonRoot") and context.get("allowPrivilegeEscalation") is False
    if is_restricted and not is_unprivileged and not request.get("runtime"):  # A named runtime may see to it itself.
        yield "Set `kubernetes.run_as_user` to a number other than 0, such as 1000."
