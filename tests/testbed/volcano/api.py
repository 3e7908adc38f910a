"""The API server, in plain dictionaries."""

import json
import logging
import time
from datetime import UTC, datetime

from kubernetes import config
from kubernetes.client import ApiException

GROUPS = {
    "Job": "batch.volcano.sh/v1alpha1",
    "Queue": "scheduling.volcano.sh/v1beta1",
    "PodGroup": "scheduling.volcano.sh/v1beta1",
    "Command": "bus.volcano.sh/v1alpha1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "PriorityClass": "scheduling.k8s.io/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "MutatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
    "ValidatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
}
PLURALS = {"PriorityClass": "priorityclasses", "NetworkPolicy": "networkpolicies"}


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def new(kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": GROUPS.get(kind, "v1"), "kind": kind, "metadata": metadata, **fields}


def reference(thing):
    return {key: thing[key] for key in ("apiVersion", "kind")} | {
        key: thing["metadata"][key] for key in ("name", "uid")
    }


def owned(owner, kind, name, **fields):
    thing = new(kind, name, owner["metadata"]["namespace"], **fields)
    thing["metadata"]["ownerReferences"] = [reference(owner) | {"controller": True, "blockOwnerDeletion": True}]
    return thing


def identity(thing):
    return thing["metadata"].get("namespace"), thing["metadata"]["name"]


def leaving(thing):
    return "deletionTimestamp" in thing["metadata"]


def omit_empty(fields):
    """As Go writes them: a count of zero is left out."""
    return {key: value for key, value in fields.items() if value}


def explain(error):
    try:
        return json.loads(error.body)["message"]
    except (AttributeError, TypeError, ValueError, KeyError):
        return str(error)


def path(kind, namespace=None, name=None):
    root = f"/apis/{GROUPS[kind]}" if kind in GROUPS else "/api/v1"
    parts = (root, namespace and f"namespaces/{namespace}", PLURALS.get(kind, f"{kind.lower()}s"), name)
    return "/".join(filter(None, parts))


class Api:
    def __init__(self, kubeconfig):
        self._client = config.new_client_from_config(str(kubeconfig))
        self._client.user_agent = "volcano-stand-in"
        self._said = {}

    def _open(self, method, url, body=None, seconds=30, **query):
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return self._client.call_api(
            url,
            method,
            query_params=list(query.items()),
            header_params={"Content-Type": content, "Accept": "application/json"},
            body=body,
            _return_http_data_only=True,
            _preload_content=False,
            _request_timeout=seconds,
        )

    def call(self, method, url, body=None, ignore=(), **query):
        try:
            return json.loads(self._open(method, url, body, **query).data)
        except ApiException as error:
            if error.status not in ignore:
                raise
            return None

    def _list(self, kind):
        header, answer = {"apiVersion": GROUPS.get(kind, "v1"), "kind": kind}, self.call("GET", path(kind))
        return [header | item for item in answer["items"]], answer["metadata"]["resourceVersion"]

    def list(self, kind):
        return self._list(kind)[0]

    def by_name(self, kind):
        return {thing["metadata"]["name"]: thing for thing in self.list(kind)}

    def create(self, thing, ignore=(409,), **query):
        return self.call("POST", path(thing["kind"], identity(thing)[0]), thing, ignore, **query)

    def patch(self, thing, changes):
        return self.call("PATCH", path(thing["kind"], *identity(thing)), changes)

    def ensure(self, thing):
        return self.create(thing) or self.patch(thing, thing)

    def delete(self, thing):
        uid = thing["metadata"].get("uid")
        options = {"preconditions": {"uid": uid}} if uid else {}
        return self.call("DELETE", path(thing["kind"], *identity(thing)), options, ignore=(404, 409))

    def set_status(self, thing, status):
        """Fails if the object has changed since it was read. A PodGroup has no status subresource."""
        if status != thing.get("status"):
            url = path(thing["kind"], *identity(thing)) + ("" if thing["kind"] == "PodGroup" else "/status")
            thing.update(self.call("PUT", url, thing | {"status": status}))

    def event(self, thing, severity, reason, message, source="vc-controller-manager"):
        """Records an event, unless it repeats the last one of its sort."""
        said = self._said.setdefault((thing["metadata"]["uid"], severity, reason), [])
        if said[-1:] == [message]:
            return
        said.append(message)
        if len(set(said)) >= 10:  # Models `EventAggregate` in client-go's tools/record/events_cache.go.
            message = f"(combined from similar events): {message}"
        namespace, name = identity(thing)
        fields = {"type": severity, "reason": reason, "message": message, "source": {"component": source}, "count": 1}
        fields |= {"firstTimestamp": now(), "lastTimestamp": now()}
        fields |= {"involvedObject": reference(thing) | {"namespace": namespace}}
        self.create(new("Event", f"{name}.{time.time_ns():x}", namespace, **fields), ignore=(403, 404))

    def watch(self, kind, changed):
        """Calls `changed(type, object)` for ever. A new connection reports all objects again, and those that went."""
        known = {}
        while True:
            try:
                things, version = self._list(kind)
                before, known = known, {thing["metadata"]["uid"]: thing for thing in things}
                for uid in before.keys() - known.keys():
                    changed("DELETED", before[uid])
                for thing in things:
                    changed("ADDED", thing)
                for line in self._open("GET", path(kind), seconds=None, watch="true", resourceVersion=version):
                    event = json.loads(line)
                    uid = event["object"]["metadata"]["uid"]  # An error has none, and so ends the connection.
                    known[uid] = event["object"]
                    if event["type"] == "DELETED":
                        del known[uid]
                    changed(event["type"], event["object"])
            except Exception as error:
                logging.warning("watching %s: %s", kind, error)
            time.sleep(1)
