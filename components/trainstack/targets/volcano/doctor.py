"""Checks the cluster and its Volcano."""

from collections.abc import Iterator

from trainstack.diagnosis import Check
from trainstack.kubernetes.doctor import cluster_checks, volcano_serves
from trainstack.stackfile.stack import StackPlan
from trainstack.targets.volcano.client import VolcanoClient
from trainstack.targets.volcano.job import BATCH
from trainstack.targets.volcano.target import VolcanoTarget


def checks(target: VolcanoTarget, stack: StackPlan) -> Iterator[Check]:
    client = VolcanoClient(target.site())
    yield from cluster_checks(client)
    yield Check("Volcano", lambda: volcano_serves(client, BATCH), needs=("scheduler",))
