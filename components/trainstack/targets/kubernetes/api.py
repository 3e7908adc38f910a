"""A thin JSON layer over the Kubernetes client, which knows every way of authenticating."""

import functools
import json
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainstack.common.errors import TrainstackError, Unreachable, missing_extra
from trainstack.common.files import absolute, find_project_file
from trainstack.common.records import Record
from trainstack.planning.connection import is_file_content
from trainstack.targets.kubernetes.names import Object

_LOADING = threading.Lock()


class Refused(TrainstackError):
    """The API server answered with an error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"The cluster refused: {message}")
        self.code, self.detail = code, message


class Forbidden(Refused):
    """The user lacks the right."""

    pass


def path_of(api_version: str, plural: str, namespace: str | None = None, name: str | None = None) -> str:
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))


@dataclass(frozen=True)
class KubernetesConnection(Record):
    kind: str
    namespace: str
    context: str
    """Empty for the kubeconfig's current one."""
    kubeconfig: str = field(repr=False)
    """A path or the file's content. It is empty for the user's usual one."""


class Api:
    def __init__(self, connection: KubernetesConnection) -> None:
        self._settings = connection.kubeconfig, connection.context, connection.kind

    @property
    def client(self) -> Any:
        with _LOADING:
            loaded = _load(*self._settings)
        if isinstance(loaded, str):
            raise Unreachable(loaded)
        return loaded

    def send(self, method: str, path: str, body: Any = None, *, patient: bool = False, **query: Any) -> Any:
        """Sends a request, and returns the reply before its body has been read."""
        client = self.client
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            return client.call_api(
                path,
                method,
                query_params=[(key, value) for key, value in query.items() if value is not None],
                header_params={"Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _return_http_data_only=True,
                _request_timeout=(5, None if patient else 30),
            )
        except ApiException as error:
            raise _translate(error.status, error.body or error.reason, client.configuration.host) from None
        except (HTTPError, OSError) as error:
            raise _no_answer(client.configuration.host, getattr(error, "reason", None) or error) from None

    def read(self, method: str, path: str, body: Any = None, **query: Any) -> bytes | None:
        """The body of the reply, or None if there is no such object."""
        try:
            reply = self.send(method, path, body, **query)
        except Refused as error:
            if error.code == 404:
                return None
            raise
        from urllib3.exceptions import HTTPError

        try:
            return bytes(reply.data)
        except HTTPError as error:
            raise _no_answer(self.client.configuration.host, error) from None

    def lines(self, path: str, **query: Any) -> Iterator[bytes]:
        """The lines of a reply that may go on for as long as a pod runs."""
        from urllib3.exceptions import HTTPError

        try:
            yield from self.send("GET", path, patient=True, **query)
        except (HTTPError, OSError) as error:
            raise _no_answer(self.client.configuration.host, f"the stream was cut ({type(error).__name__})") from None

    def get(self, path: str, **query: Any) -> Object:
        """An object. It is empty if there is no such object."""
        found: Object = json.loads(self.read("GET", path, **query) or b"{}")
        return found

    def items(self, path: str, labels: Mapping[str, str] | None = None, **query: Any) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        return list(self.get(path, labelSelector=selector or None, **query).get("items") or [])

    def delete(self, path: str) -> None:
        self.read("DELETE", path, propagationPolicy="Background")


def _no_answer(host: str, cause: object) -> Unreachable:
    return Unreachable(
        f"The cluster at {host} does not answer: {str(cause).rpartition('>: ')[2]}. Check your connection."
    )


def _translate(code: int, body: bytes | str, host: str) -> TrainstackError:
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        # Not the API server's own word, so even a 404 says nothing about an object.
        if code != 404 or b"404 page not found" not in (body if isinstance(body, bytes) else body.encode()):
            return _no_answer(host, f"HTTP {code}")
        message = "no such API"
    if code == 401:
        return Unreachable(f"The cluster at {host} does not accept your credentials. Log in again.")
    if code == 429 or code >= 500:
        return _no_answer(host, message)
    return (Forbidden if code == 403 else Refused)(code, message)


@functools.cache
def _load(kubeconfig: str, context: str, extra: str) -> Any:
    """A client, or the reason why there is none."""
    try:
        import yaml
        from kubernetes import client, config
    except ImportError:
        raise missing_extra("This target", extra) from None
    settings = client.Configuration()
    settings.connection_pool_maxsize, settings.retries = 64, 2
    if is_file_content(kubeconfig):
        try:
            config.load_kube_config_from_dict(yaml.safe_load(kubeconfig), context or None, settings, False)
        except Exception as error:  # The message of a malformed file could quote its credentials.
            return (
                f"`target.kubeconfig` is not a usable kubeconfig ({type(error).__name__}). Check it and its `context`."
            )
        return client.ApiClient(settings)
    project = find_project_file(Path.cwd())
    path = str(absolute(kubeconfig, project.parent if project else Path.cwd())) if kubeconfig else None
    try:
        config.load_kube_config(path or os.environ.get("KUBECONFIG"), context or None, settings, persist_config=False)
    except Exception as error:  # A malformed file raises whatever its reader happens to meet.
        if path or context or os.environ.get("KUBECONFIG") or "KUBERNETES_SERVICE_HOST" not in os.environ:
            return f"There is no usable kubeconfig ({str(error).rstrip('.')}). Set KUBECONFIG or `target.kubeconfig`."
        config.load_incluster_config(settings)
    return client.ApiClient(settings)
