"""Records what a scheduler holds for a stack, and serves that record read-only on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


def record_kubernetes(bed):
    """The stack's objects, with their labels, annotations and statuses."""
    kinds = ",".join([*bed.namespaced, "pods", "configmaps"])
    found = bed.get(kinds, "--selector", "trainstack/stack") + bed.own_cluster_wide()
    # The API server's own bookkeeping, which no code of ours reads.
    return [each | {"metadata": each["metadata"] | {"managedFields": []}} for each in found]


def answer_kubernetes(objects, method, path, query, body):
    """Gets an object by name, or lists those of a kind that have the selector's labels."""
    parts = path.strip("/").split("/")
    version, rest = ("v1", parts[2:]) if parts[0] == "api" else ("/".join(parts[1:3]), parts[3:])
    plural, *name = (rest[2:] if rest[:1] == ["namespaces"] and len(rest) > 2 else rest) or [""]
    found = [
        each
        for each in objects
        if each["apiVersion"] == version and plural in (f"{each['kind'].lower()}s", f"{each['kind'].lower()}es")
    ]
    if method != "GET":
        return 403, {"kind": "Status", "message": "the record is read-only"}
    if name:
        named = [each for each in found if [each["metadata"]["name"]] == name]
        return (200, named[0]) if named else (404, {"kind": "Status", "message": "not found"})
    for term in filter(None, query.get("labelSelector", "").split(",")):
        key, equals, value = term.partition("=")
        labelled = [each for each in found if key in each["metadata"].get("labels", {})]
        found = [each for each in labelled if not equals or each["metadata"]["labels"][key] == value]
    return 200, {"items": found}


def record_volcengine(bed):
    """The jobs, whose `Description` is our note, and the queues."""
    jobs = json.loads(json.dumps(list(bed.service.jobs.values())))
    for variable in (variable for job in jobs for variable in job["RuntimeConfig"].get("Envs", [])):
        if variable.get("IsPrivate"):
            variable["Value"] = "******"  # As the service shows it.
        elif variable["Name"].startswith("TRAINSTACK_PART_"):
            variable["Value"] = "(left out)"  # The launcher and the code as base64, with this machine's paths inside.
    return {"Job": jobs, "ResourceQueue": list(bed.service.queues.values())}


def answer_volcengine(record, method, path, query, body):
    action, reply = query["Action"], {"ResponseMetadata": {"Action": query["Action"]}}
    if action.startswith("List"):
        found = record.get(action.removeprefix("List").removesuffix("s"), [])
        found = [each for each in found if body.get("NameContains", "") in each["Name"]]
        found = [each for each in found if each["Id"] in body.get("Ids", [each["Id"]])]
        return 200, reply | {"Result": {"Items": found, "TotalCount": len(found), "PageNumber": 1, "PageSize": 100}}
    for each in record.get(action.removeprefix("Get"), []):
        if each["Id"] == body["Id"]:
            return 200, reply | {"Result": each}
    return 403, {"ResponseMetadata": {"Error": {"Code": "AccessDenied", "Message": f"{action} is not recorded"}}}


def record_airflow(bed):
    """The API's replies by route. A DAG run's `conf` and `note` are our notes."""
    routes = [f"dags/{dag_id}" for dag_id in bed.dag_ids()]
    for run in bed.runs():
        routes += [run, f"{run}/taskInstances"]
        for task in bed.call("GET", f"{run}/taskInstances")["task_instances"]:
            entries = f"{run}/taskInstances/{task['task_id']}/xcomEntries"
            routes += [f"{entries}/{entry['key']}" for entry in bed.call("GET", entries)["xcom_entries"]]
    replies = {route: bed.call("GET", route) for route in routes}
    pools = {task["pool"] for reply in replies.values() for task in reply.get("task_instances", [])}
    return replies | {f"pools/{pool}": bed.call("GET", f"pools/{pool}") for pool in sorted(pools - {"default_pool"})}


def answer_airflow(replies, method, path, query, body):
    if path == "/auth/token":
        return 201, {"access_token": "recorded"}
    route = path.removeprefix("/api/v2/")
    if method != "GET" and route != "dags/~/dagRuns/list":
        return 403, {"detail": "the record is read-only"}
    if route.endswith(("/dagRuns", "/dagRuns/list")):
        runs = [reply for key, reply in replies.items() if key.split("/")[-2:-1] == ["dagRuns"]]
        runs = [run for run in runs if route.split("/")[1] in ("~", run["dag_id"])]
        runs = [run for run in runs if run["dag_id"] in body.get("dag_ids", [run["dag_id"]])]
        return 200, {"dag_runs": runs, "total_entries": len(runs)}
    if route == "dags":
        dags = [reply for key, reply in replies.items() if key.split("/")[:-1] == ["dags"]]
        dags = [dag for dag in dags if query.get("dag_id_pattern", "") in dag["dag_id"]]
        return 200, {"dags": dags, "total_entries": len(dags)}
    if route == "variables":
        return 200, {route: [], "total_entries": 0}
    return (200, replies[route]) if route in replies else (404, {"detail": "not found"})


RECORDERS = {
    "kubeflow": record_kubernetes,
    "volcano": record_kubernetes,
    "volcengine": record_volcengine,
    "airflow": record_airflow,
}
_ANSWERS = {
    "kubeflow": answer_kubernetes,
    "volcano": answer_kubernetes,
    "volcengine": answer_volcengine,
    "airflow": answer_airflow,
}


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        target, payload = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = self.command, unquote(target.path), dict(parse_qsl(target.query)), json.loads(payload or "{}")
        status, reply = _ANSWERS[self.server.kind](json.loads(self.server.record.read_text()), *request)
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(kind, record):
    """Yields the server's address. The file `record` is read at each request, so it may be written afterwards."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.kind, server.record = kind, record
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
