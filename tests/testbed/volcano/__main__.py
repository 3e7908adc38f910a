"""A stand-in for Volcano's webhook, controllers and scheduler. docs/testing.md says what it leaves out.

usage: python -m tests.testbed.volcano WORK    (start.sh runs it)
"""

import contextlib
import logging
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

from kubernetes.client import ApiException

from . import manifests, queues, webhook
from .api import Api, explain, identity
from .controller import JobController
from .resources import finished
from .scheduler import Scheduler

LAG = 0.2  # Seconds from a change to the pass that sees it. Changes that come together share a pass.
RETRY = 2


def one_pass(api, controller):
    """Reads everything afresh, so no cache can be stale. Returns whether it all went well."""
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
        jobs, all_queues, pods = api.list("Job"), api.list("Queue"), api.list("Pod")
        groups = {identity(group): group for group in api.list("PodGroup") if "spec" in group}
        scheduler = Scheduler(api, all_queues, groups.values(), pods)
        for gang in scheduler.gangs:
            with guard(identity(gang.group)):
                scheduler.schedule(gang)
        by_owner = defaultdict(list)
        for pod in pods:
            for owner in pod["metadata"].get("ownerReferences", []):
                by_owner[owner["uid"]].append(pod)
        for job in jobs:
            with guard(identity(job)):
                group = groups.get((job["metadata"]["namespace"], manifests.group_name(job)))
                controller.sync(job, by_owner[job["metadata"]["uid"]], group)
        for queue in all_queues:
            with guard(identity(queue)):
                queues.sync(api, queue, groups.values(), scheduler.allocated(queue["metadata"]["name"]))
    return not failures


def main(work):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    api, wake = Api(work / "kubeconfig"), threading.Event()

    def changed(how, thing):
        """Other schedulers' pods matter only when they leave room."""
        foreign = thing["kind"] == "Pod" and manifests.GROUP_NAME not in thing["metadata"].get("annotations", {})
        if not foreign or how == "DELETED" or finished(thing):
            wake.set()

    webhook.serve(api, work / "pki")
    webhook.register(api, work / "pki")
    queues.create_built_in(api)
    for kind in ("Job", "Queue", "PodGroup", "Pod", "Node", "PriorityClass"):
        threading.Thread(target=api.watch, args=(kind, changed), daemon=True).start()
    controller = JobController(api)
    while True:
        wake.clear()
        went_well = one_pass(api, controller)
        wake.wait(None if went_well else RETRY)
        time.sleep(LAG)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
