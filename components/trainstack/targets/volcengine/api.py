"""Calls the official SDK with plain documents, and sorts its many ways of failing into a few."""

import ast
import contextlib
import copy
import functools
import json
import os
import random
import re
import time
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from trainstack.common.errors import Denied, TrainstackError, Unreachable, missing_extra, shorten, suggest
from trainstack.common.records import Document

_SERVICES = {
    "ml": ("volcenginesdkmlplatform20240701", "MLPLATFORM20240701Api"),
    "vepfs": ("volcenginesdkvepfs", "VEPFSApi"),
}
_KEY_NAMES = (
    ("VOLC_AK", "VOLC_SK"),
    ("VOLCENGINE_ACCESS_KEY", "VOLCENGINE_SECRET_KEY"),
    ("VOLC_ACCESSKEY", "VOLC_SECRETKEY"),
)
_PAUSES_SECONDS = (0.3, 0.6, 1.2, 2.4)
_LISTS_BY_PROJECT = ("ListJobs", "ListResourceQueues")


class Refused(TrainstackError):
    """The service answered, and did not do it."""

    def __init__(self, action: str, code: str, message: str, fix: str = "") -> None:
        super().__init__(f"Volcengine refused {action}: {shorten(message, 800)} ({code}){fix and '. '}{fix}")
        self.action, self.code = action, code


class Forbidden(Refused, Denied):
    """IAM does not let these keys call the action."""


class Unanswered(Unreachable):
    """The request may have been carried out, or not."""


def keys() -> tuple[str, str] | None:
    found = ((os.environ.get(access, ""), os.environ.get(secret, "")) for access, secret in _KEY_NAMES)
    return next((pair for pair in found if all(pair)), None)


def session_token() -> str:
    return os.environ.get("VOLCENGINE_SESSION_TOKEN", "")


def _has_other_credentials() -> bool:
    """Whether the SDK's own chain has something to find. It asks the instance's metadata only if told to."""
    os.environ.setdefault("VOLCENGINE_ECS_METADATA_DISABLED", "true")
    profile = os.environ.get("VOLCENGINE_CLI_CONFIG_FILE") or Path.home() / ".volcengine" / "config.json"
    from_instance = os.environ["VOLCENGINE_ECS_METADATA_DISABLED"].lower() != "true"
    return from_instance or "VOLCENGINE_OIDC_ROLE_TRN" in os.environ or os.path.isfile(profile)


def _module(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise missing_extra("This target", "volcengine") from None


@functools.cache
def _client(region: str, endpoint: str, pair: tuple[str, str] | None) -> Any:
    core = _module("volcenginesdkcore")
    settings = core.Configuration()
    settings.region, settings.host, settings.connect_timeout = region, endpoint or None, 10
    settings.ak, settings.sk = pair or ("", "")
    settings.session_token = session_token()
    settings.auto_retry = False  # It would send CreateJob again after a lost reply, and there is no client token.
    client = core.ApiClient(settings)
    host = endpoint.rpartition("://")[2].partition("/")[0]
    host = host or settings.endpoint_provider.endpoint_for("ml_platform", region).host
    if urllib.request.proxy_bypass_environment(host):  # type: ignore[attr-defined]
        # The SDK ignores NO_PROXY. It chooses its proxy by the scheme, so a transport made without one has none.
        direct = copy.copy(settings)
        direct.scheme = ""
        client.rest_client = _module("volcenginesdkcore.rest").RESTClientObject(direct)
    return client


def request_model(action: str, body: Mapping[str, Any], service: str = "ml") -> Any:
    """The SDK's own request. Given a plain dict, it would send that and then fail to read the reply."""
    return _build(_module(_SERVICES[service][0]), f"{action}Request", body)


def _build(models: Any, kind: str, value: Any) -> Any:
    if kind.startswith("list[") and isinstance(value, list):
        return [_build(models, kind[5:-1], item) for item in value]
    model = getattr(models, kind, None)
    if model is None or not isinstance(value, Mapping):
        return value
    fields = {wire: name for name, wire in model.attribute_map.items()}
    if unknown := sorted(value.keys() - fields.keys()):
        raise TrainstackError(f"Volcengine has no field {unknown[0]} there. {suggest(unknown[0], fields, 'fields')}")
    try:
        return model(
            **{fields[key]: _build(models, model.swagger_types[fields[key]], item) for key, item in value.items()}
        )
    except ValueError as error:
        raise TrainstackError(f"Volcengine's SDK refuses this: {error}") from None


@dataclass(frozen=True)
class Api:
    region: str
    endpoint: str
    project: str | None = None
    """The project to which lists are kept, for keys that may see no other."""
    repeats: bool = True
    """Whether a request that fails is sent again at all."""

    def call(self, action: str, body: Mapping[str, Any], service: str = "ml", *, once: bool = False) -> Document:
        """Calls an action. A throttled request is sent again, and so is one without an answer unless `once` is set."""
        request = request_model(action, body, service)
        if not keys() and not _has_other_credentials():
            raise Unreachable("There are no Volcengine credentials. Set VOLC_AK and VOLC_SK.")
        for pause in _PAUSES_SECONDS if self.repeats else ():
            try:
                return self._send(action, request, service)
            except (Unanswered, _Throttled) as error:
                if once and isinstance(error, Unanswered):
                    raise
                time.sleep(pause * random.uniform(1, 2))
        return self._send(action, request, service)

    def pages(self, action: str, body: Mapping[str, Any], service: str = "ml", key: str = "Items") -> list[Document]:
        """Every item of a list. If the list shrinks between two pages, one may be skipped, so it is read again."""
        if self.project and action in _LISTS_BY_PROJECT:
            body = {**body, "ProjectName": self.project}
        for _ in range(5):
            if (items := self._read_pages(action, body, service, key)) is not None:
                return items
        raise Unanswered(f"Volcengine's answer to {action} keeps changing while it is read. Try again later.")

    def _read_pages(self, action: str, body: Mapping[str, Any], service: str, key: str) -> list[Document] | None:
        items: list[Document] = []
        number, total = 1, 0
        while reply := self.call(action, {**body, "PageNumber": number, "PageSize": 100}, service):
            if reply.get("TotalCount", 0) < total:
                return None
            items += (page := reply.get(key, []))
            number, total = number + 1, reply.get("TotalCount", 0)
            if not page or len(items) >= total:
                return items
        raise Unanswered(f"Volcengine's answer to {action} is blank, without even a count. Try again later.")

    def dry_run(self, action: str, body: Mapping[str, Any]) -> None:
        """Raises if the service would refuse the request.

        It reports success as an error too, with a code of its own.
        """
        try:
            self.call(action, {**body, "DryRun": True})
        except Refused as error:
            if error.code != "DryRunOperation":
                raise

    def _send(self, action: str, request: Any, service: str) -> Document:
        package, name = _SERVICES[service]
        client, rest = _client(self.region, self.endpoint, keys()), _module("volcenginesdkcore.rest")
        method = getattr(getattr(_module(package), name)(client), re.sub(r"(?<!^)(?=[A-Z])", "_", action).lower())
        try:
            reply = method(request)
        except rest.ApiException as error:
            raise _translate(action, error) from None
        except Exception as error:  # urllib3's errors come through raw, and a reply that is no JSON as AttributeError.
            raise Unanswered(f"Volcengine does not answer ({type(error).__name__}). Check your connection.") from None
        return dict(_plain(reply) or {})


def _plain(value: Any) -> Any:
    """A reply in the API's own names."""
    if hasattr(value, "attribute_map"):
        fields = {wire: getattr(value, name) for name, wire in value.attribute_map.items()}
        return {wire: _plain(item) for wire, item in fields.items() if item is not None}
    return [_plain(item) for item in value] if isinstance(value, list) else value


class _Throttled(Unreachable):
    pass


def _translate(action: str, error: Any) -> TrainstackError:
    told: Document = {}
    with contextlib.suppress(ValueError, SyntaxError, KeyError, TypeError):
        # An error under status 200 arrives as the text of a Python dict.
        told = (
            json.loads(error.body)["ResponseMetadata"]["Error"] if error.body else dict(ast.literal_eval(error.reason))
        )
    code, message = told.get("Code", ""), told.get("Message", error.reason)
    if error.status == 429 or code == "FlowLimitExceeded":
        return _Throttled("Volcengine keeps throttling your requests. Try again later.")
    if code == "DryRunOperation":
        return Refused(action, code, message)
    if error.status == 413:
        return Refused(action, code or "413", message if code else "the request is too large")
    # CreateJob is also denied for a folder of vePFS that the user may not mount. IAM's own refusal names the action.
    if code == "LackPolicy" or (code == "AccessDenied" and (action != "CreateJob" or f":{action}" in message)):
        return Forbidden(action, code, message, _fix_for_denial(action))
    if not code or error.status >= 500 or code.startswith("Internal") or code == "ServiceNotFound":
        return Unanswered(f"Volcengine does not answer {action}: {message} ({code or error.status}). Try again later.")
    if error.status == 401:
        return Unreachable(
            f"Volcengine does not accept your credentials: {message} ({code}). Check VOLC_AK and VOLC_SK."
        )
    return Refused(action, code, message)


def _fix_for_denial(action: str) -> str:
    fix = "Ask your administrator to allow that action."
    if action in _LISTS_BY_PROJECT:
        return f"{fix} If your keys are limited to one project, set `target.project` and `target.project_only`."
    return fix
