"""Volcano's queue controller."""

from collections import Counter

from .api import new, omit_empty
from .resources import quantities


def create_built_in(api):
    for name in ("root", "default"):
        api.create(new("Queue", name, spec={"weight": 1, "reclaimable": name == "default"}))


def sync(api, queue, groups, allocated):
    name = queue["metadata"]["name"]
    if name != "root" and not queue.get("spec", {}).get("parent"):
        queue = api.patch(queue, {"spec": {"parent": "root"}})
    phases = (group.get("status", {}).get("phase") for group in groups if group["spec"]["queue"] == name)
    status = omit_empty(Counter((phase or "Pending").lower() for phase in phases))
    status["state"] = queue.get("status", {}).get("state", "Open")
    status["allocated"] = {"cpu": "0", "memory": "0"} | quantities(allocated)
    api.set_status(queue, status)
