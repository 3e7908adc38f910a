"""Serves the admission rules over TLS on loopback, and registers them with the API server."""

import base64
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import admission, queue_rules
from .api import GROUPS, new

PORT = 9444
DEFAULTS = {"Job": admission.default_job, "Queue": queue_rules.default_queue}
FAULTS = {"Job": admission.job_faults, "Queue": queue_rules.queue_faults, "PodGroup": admission.group_faults}
# Those of `--enabled-admission` in installer/volcano-development.yaml that concern these kinds.
OPERATIONS = {
    "mutate": {"Job": ["CREATE"], "Queue": ["CREATE"]},
    "validate": {"Job": ["CREATE", "UPDATE"], "Queue": ["CREATE", "UPDATE", "DELETE"], "PodGroup": ["CREATE"]},
}


def mutate(api, request):
    spec = DEFAULTS[request["kind"]["kind"]](api, request["object"])
    patch = json.dumps([{"op": "add", "path": "/spec", "value": spec}])
    return {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch.encode()).decode()}


def validate(api, request):
    kind, thing, old = request["kind"]["kind"], request.get("object"), request.get("oldObject")
    if faults := list(FAULTS[kind](api, thing, old)):
        # Volcano gives no code, and the API server makes that 400.
        return {"allowed": False, "status": {"message": "; ".join(faults)}}
    ignored = admission.not_played(thing["spec"]) if kind == "Job" and not old else ()
    return {"allowed": True, "warnings": [f"Volcano's stand-in ignores {what}" for what in ignored]}


def serve(api, pki):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            answer = (mutate if self.path.startswith("/mutate") else validate)(api, request)
            body = json.dumps(review | {"response": answer | {"uid": request["uid"]}}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pki / "node.crt", pki / "node.key")
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()


def register(api, pki):
    ca = base64.b64encode((pki / "ca.crt").read_bytes()).decode()

    def hook(verb, kind, operations):
        group, version = GROUPS[kind].split("/")
        rule = {"apiGroups": [group], "apiVersions": [version], "resources": [f"{kind.lower()}s"]}
        return {
            "name": f"{verb}{kind.lower()}.volcano.sh",
            "clientConfig": {"url": f"https://127.0.0.1:{PORT}/{verb}", "caBundle": ca},
            "rules": [rule | {"operations": operations}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
        }

    for verb, kind in (("mutate", "MutatingWebhookConfiguration"), ("validate", "ValidatingWebhookConfiguration")):
        api.ensure(new(kind, "volcano-stand-in", webhooks=[hook(verb, *each) for each in OPERATIONS[verb].items()]))
