"""Airflow's REST API. Credentials are read from the environment for each process, and kept nowhere."""

import functools
import http.client
import json
import os
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import quote, urlencode

from trainstack.common.errors import TrainstackError, Unreachable, shorten

_LOGIN = "Export AIRFLOW_USERNAME and AIRFLOW_PASSWORD, or AIRFLOW_TOKEN."
_PAUSES_SECONDS = (0.5, 1, 2)
_tokens: dict[str, str] = {}
_LOGGING_IN = threading.Lock()
_CONNECTIONS = threading.Semaphore(8)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would hand the token to wherever it is sent."""

    def redirect_request(self, *_: Any) -> None:
        return None


def path(*parts: object) -> str:
    return "/".join(quote(str(part), safe="") for part in parts)


def _exchange(request: urllib.request.Request) -> tuple[int, bytes]:
    with _CONNECTIONS:
        try:
            reply = _opener().open(request, timeout=120)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read()


@functools.cache
def _opener() -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(_NoRedirects)


class Api:
    def __init__(self, url: str) -> None:
        self._url = url

    def call(self, method: str, route: str, body: Any = None, allow: Collection[int] = (), **query: Any) -> Any:
        """None for a status in `allow`."""
        address = f"/api/v2/{route}{'?' * bool(query)}{urlencode(query)}"
        status, reply = self._send(method, address, body, self._token())
        if status in (401, 403) and _tokens.pop(self._url, "") != "":  # It may have expired.
            status, reply = self._send(method, address, body, self._token())
        if status < 300 or status in allow:
            return reply if status < 300 else None
        # A reply can repeat what was sent.
        detail = "" if route.startswith("variables") else shorten(str(reply.get("detail", "")), 500)
        if status == 401:
            raise Unreachable(f"Airflow at {self._url} does not accept the token. {_LOGIN}")
        fix = " Ask for a role that may, such as Op." if status == 403 else ""
        raise TrainstackError(f"Airflow answers {method} {route} with {status}: {detail.rstrip('.')}.{fix}")

    def items(self, route: str, key: str, **query: Any) -> Iterator[Any]:
        offset = 0
        while True:
            page = self.call("GET", route, limit=100, offset=offset, **query)
            yield from page[key]
            offset += len(page[key])
            if not page[key] or offset >= page["total_entries"]:
                return

    def _token(self) -> str:
        if token := os.environ.get("AIRFLOW_TOKEN"):
            return token.strip()
        with _LOGGING_IN:
            if self._url not in _tokens:
                login = {key: os.environ.get(f"AIRFLOW_{key.upper()}") for key in ("username", "password")}
                if not all(login.values()):
                    raise Unreachable(f"There are no credentials for Airflow at {self._url}. {_LOGIN}")
                status, reply = self._send("POST", "/auth/token", login, "")
                if status >= 300:
                    raise Unreachable(f"Airflow at {self._url} refuses {login['username']} with {status}. {_LOGIN}")
                _tokens[self._url] = reply["access_token"]
            return _tokens[self._url]

    def _send(self, method: str, address: str, body: Any, token: str) -> tuple[int, Any]:
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + address, data, headers, method=method)
        try:
            status, text = _exchange(request)
            for seconds in _PAUSES_SECONDS:
                if status >= 500:  # Such as a deadlock with the scheduler. Every request of ours can be repeated.
                    time.sleep(seconds)
                    status, text = _exchange(request)
            if status >= 500 or 300 <= status < 400:
                raise OSError(f"status {status}")
            return status, json.loads(text or "{}")
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = "its reply is not JSON" if isinstance(error, ValueError) else getattr(error, "reason", error)
            fix = "Check that `target.url` is the API server of Airflow 3, or try again later."
            raise Unreachable(f"Airflow at {self._url} does not answer: {cause}. {fix}") from None
