"""Applies the rules to each resource as Pulumi registers it."""

import re
from collections.abc import Iterable, Mapping

from trainstack.common.records import Document
from trainstack_policy import practices, quotas
from trainstack_policy.limits import for_stack
from trainstack_policy.rule import Limits
from trainstack_policy.survey import Survey

RULES = [*quotas.RULES, *practices.RULES]
_SHOWN = 10
_ABOUT_A_POINT = re.compile(r"Run `(?P<sweep>[^`]+?)/(?P<point>\w[\w-]*=[^`]*)` (?P<fault>.*)", re.DOTALL)


def is_relevant(token: str) -> bool:
    """Whether a resource of this type can launch a job or create a queue."""
    package, module, kind = [*token.split(":"), "", ""][:3]
    if package == "trainstack":
        return kind == "Ledger" if module == "index" else kind in ("Job", "Points", "Run", "Queue")
    return package == "kubernetes" and kind not in ("ConfigMap", "Secret", "CustomResourceDefinition")


class Evaluator:
    """Evaluates the rules for one preview or update. Resources arrive one at a time, each before it is created."""

    def __init__(self, config: Mapping[str, Limits], project: str, stack: str) -> None:
        config = quotas.with_default_cap(config)
        chosen = {rule.name: for_stack(config.get(rule.name, {}), project, stack) for rule in RULES}
        self._rules = [(rule, chosen[rule.name]) for rule in RULES if chosen[rule.name].get("enabled", True)]
        self._survey = Survey()
        self._reported: set[str] = set()

    def violations(self, urn: str, token: str, name: str, inputs: Document) -> dict[str, list[str]]:
        """The new violations that this resource causes, by rule name.

        Each message is reported only once. That is enough, because Pulumi goes no further after a mandatory violation.
        """
        news, found = self._survey.see(urn, token, name, inputs), {}
        for rule, limits in self._rules if news.jobs or news.queues else ():
            messages = list(rule.on_stack(self._survey, limits)) if news.grew else []
            messages += [message for queue in news.queues for message in rule.on_queue(queue, limits)]
            messages += [message for job in news.jobs for message in rule.on_job(job, limits)]
            if fresh := [message for message in messages if rule.name + message not in self._reported]:
                self._reported.update(rule.name + message for message in fresh)
                fresh = _once_for_each_sweep(fresh)
                found[rule.name] = fresh[:_SHOWN]
                if len(fresh) > _SHOWN:
                    found[rule.name].append(f"And {len(fresh) - _SHOWN} more.")
        return found


def _once_for_each_sweep(messages: Iterable[str]) -> list[str]:
    """Where the messages about a sweep's points differ only in their numbers, keeps one point's, with a count."""
    alike: dict[tuple[str, str], dict[str, list[str]]] = {}
    for message in messages:
        if found := _ABOUT_A_POINT.match(message):
            kind = found["sweep"], re.sub(r"\d[\w.]*( GPUs?)?", "", found["fault"])
            alike.setdefault(kind, {}).setdefault(found["point"], []).append(message)
        else:
            alike["", message] = {"": [message]}
    merged = []
    for (sweep, _), points in alike.items():
        scope = f" This applies to {len(points):,} points of sweep `{sweep}`." if len(points) > 1 else ""
        merged += [message + scope for message in next(iter(points.values()))]
    return merged
