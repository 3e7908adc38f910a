"""Just enough of a bucket to put an object and get it back. botocore's own signer judges each download."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

REGION = "cn-beijing"


@contextlib.contextmanager
def serve(secret_key):
    """Yields the server, which has an `endpoint`, its `objects` by path, and a switch `is_read_only`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        server.objects, server.secret_key, server.is_read_only = {}, secret_key, False
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.server.is_read_only:
            self.server.objects[self.path] = content
        self._reply(403 if self.server.is_read_only else 200)

    def do_GET(self):
        if not self._is_signed():
            self._reply(403)
        else:
            self._reply(200 if self.path in self.server.objects else 404, self.server.objects.get(self.path, b""))

    def _is_signed(self):
        fields = dict(each.strip(",").split("=") for each in self.headers.get("Authorization", "").split()[1:])
        if not fields:
            return False
        headers = {name: self.headers[name] for name in fields["SignedHeaders"].split(";")}
        request = AWSRequest("GET", self.server.endpoint + self.path, headers)
        request.context["timestamp"] = self.headers["X-Amz-Date"]
        signer = S3SigV4Auth(Credentials("", self.server.secret_key), "s3", REGION)
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return signer.signature(text, request) == fields["Signature"]

    def _reply(self, status, content=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
