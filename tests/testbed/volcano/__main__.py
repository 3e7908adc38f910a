"""A stand-in for the webhook, controllers and scheduler of Volcano 1.15.1. docs/testing.md says what it leaves out.

A rule that "models" a function names it as it is in that release's source.

usage: python -m tests.testbed.volcano WORK    (start.sh runs it)
"""

import contextlib
import logging
import sys
import threading
import time
from pathlib import Path

from kubernetes.client import ApiException

from . import manifests, queues, webhook
from .api import Api, explain, identity, new
from .controller import JobController
from .resources import finished
from .scheduler import Scheduler

LAG = 0.2  # Seconds from a change to the pass that sees it. Changes that come together share a pass.
RETRY = 2


class Cluster:
    """What one pass reads."""

    def __init__(self, api):
        self.jobs, self.pods, self.nodes = api.list("Job"), api.list("Pod"), api.list("Node")
        self.queues = api.by_name("Queue")
        self.groups = {identity(group): group for group in api.list("PodGroup") if "spec" in group}
        self.priorities = {name: each["value"] for name, each in api.by_name("PriorityClass").items()}


def define_commands(api):
    """The test cluster has Volcano's other CRDs. This one checks no field."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": "bus.volcano.sh", "scope": "Namespaced", "names": {"kind": "Command", "plural": "commands"}}
    spec["versions"] = [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}]
    api.create(new("CustomResourceDefinition", "commands.bus.volcano.sh", spec=spec))


def one_pass(api, controller):
    """Returns whether it all went well."""
    failures = []

    @contextlib.contextmanager
    def guard(what):
        try:
            yield
        except ApiException as error:
            failures.append(what)
            if error.status not in (404, 409):
                logging.warning("%s: %s", what, explain(error))
        except Exception:
            failures.append(what)
            logging.exception(what)

    with guard("the pass"):
        controller.read_news()
        cluster = Cluster(api)
        scheduler = Scheduler(api, cluster)
        scheduler.session(guard)
        controller.work(cluster, guard)
        for name, queue in cluster.queues.items():
            with guard(name):
                queues.sync(api, queue, scheduler.allocated(name))
    return not failures


def main(work):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    api, wake = Api(work / "kubeconfig"), threading.Event()
    controller = JobController(api)

    def changed(how, thing):
        """Other schedulers' pods matter only when they leave room."""
        if thing["kind"] in ("Pod", "Command"):
            controller.news.append((how, thing))
        foreign = thing["kind"] == "Pod" and manifests.GROUP_NAME not in thing["metadata"].get("annotations", {})
        if not foreign or how == "DELETED" or finished(thing):
            wake.set()

    define_commands(api)
    controller.news.extend(("ADDED", pod) for pod in api.list("Pod"))
    webhook.serve(api, work / "pki")
    webhook.register(api, work / "pki")
    queues.create_built_in(api)
    for kind in ("Job", "Queue", "PodGroup", "Command", "Pod", "Node", "PriorityClass"):
        threading.Thread(target=api.watch, args=(kind, changed), daemon=True).start()
    while True:
        wake.clear()
        went_well = one_pass(api, controller)
        wake.wait(min(controller.delays(), default=None) if went_well else RETRY)
        time.sleep(LAG)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
