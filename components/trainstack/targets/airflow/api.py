"""Airflow's REST API. Credentials are read from the environment for each process, and kept nowhere."""

import functools
import json
import os
import subprocess
import threading
import urllib.request
from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import quote, unquote, urlencode

import urllib3

from trainstack.common.errors import TrainstackError, Unreachable, shorten

_LOGIN = "Export AIRFLOW_USERNAME and AIRFLOW_PASSWORD, or AIRFLOW_TOKEN, or AIRFLOW_TOKEN_COMMAND."
_TOKEN_COMMAND_SECONDS = 120
# Every request of ours can be repeated. A 500 may be no more than a deadlock with Airflow's own scheduler.
_RETRIES = urllib3.Retry(
    total=4,
    connect=1,
    read=1,
    other=0,
    allowed_methods=None,
    status_forcelist=(429, *range(500, 600)),
    backoff_factor=0.25,
    raise_on_status=False,
)

_tokens: dict[str, str] = {}
_LOGGING_IN = threading.Lock()


class Forbidden(TrainstackError):
    """The user's role lacks the right."""


def path(*parts: object) -> str:
    return "/".join(quote(str(part), safe="") for part in parts)


@functools.cache
def _pool(url: str) -> urllib3.PoolManager:
    """At most eight connections, which are kept open. The usual proxy variables apply."""
    address = urllib3.util.parse_url(url)
    proxy = (
        None
        if urllib.request.proxy_bypass(address.netloc or "")
        else urllib.request.getproxies().get(str(address.scheme))
    )
    if proxy is None:
        return urllib3.PoolManager(maxsize=8, block=True)
    via = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=via.auth and unquote(via.auth))
    return urllib3.ProxyManager(via.url, proxy_headers=headers, maxsize=8, block=True)


def _pages(key: str, page_at: Callable[[int], Any]) -> Iterator[Any]:
    """A list that shrinks between two pages is read again, since an item has slipped back to a page already read."""
    items: list[Any] = []
    total = 0
    while True:
        page = page_at(len(items))
        if page["total_entries"] < total:
            items, total = [], 0
            continue
        items, total = items + page[key], page["total_entries"]
        if not page[key] or len(items) >= total:
            yield from items
            return


def _fixed_token() -> str:
    return "" if os.environ.get("AIRFLOW_TOKEN_COMMAND") else os.environ.get("AIRFLOW_TOKEN", "").strip()


def _run_token_command(command: str) -> str:
    """Neither the command nor what it prints is shown, since either may hold a secret."""
    try:
        done = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TOKEN_COMMAND_SECONDS
        )
    except subprocess.TimeoutExpired:
        cause = f"has not ended after {_TOKEN_COMMAND_SECONDS} s"
    else:
        words = done.stdout.split()
        if not done.returncode and len(words) == 1 and words[0].isascii():
            return words[0].decode()
        cause = f"exited with code {done.returncode}" if done.returncode else "must print a token and nothing else"
    raise Unreachable(f"AIRFLOW_TOKEN_COMMAND {cause}. Run it in your shell to see why, and log in if it asks.")


class Api:
    def __init__(self, url: str) -> None:
        self.url = url

    def call(self, method: str, route: str, body: Any = None, allow: Collection[int] = (), **query: Any) -> Any:
        """The reply, or None for a status in `allow`."""
        address = f"/api/v2/{route}?{urlencode(query)}" if query else f"/api/v2/{route}"
        status, reply = self._send(method, address, body, token := self._token())
        if status in (401, 403) and self._discard(token):  # The token may have expired.
            status, reply = self._send(method, address, body, self._token())
        if status < 300 or status in allow:
            return reply if status < 300 else None
        # A reply can repeat what was sent, and a Variable may hold secrets.
        detail = "" if route.startswith("variables") else shorten(str(reply.get("detail", "")), 500)
        if status == 401:
            raise Unreachable(f"Airflow at {self.url} does not accept the token. {_LOGIN}")
        message = f"Airflow answers {method} {route} with {status}: {detail.rstrip('.')}."
        raise (
            Forbidden(f"{message} Ask for a role that may, such as Op.") if status == 403 else TrainstackError(message)
        )

    def items(self, route: str, key: str, **query: Any) -> Iterator[Any]:
        """The items under `key` on every page of a list."""
        return _pages(key, lambda offset: self.call("GET", route, limit=100, offset=offset, **query))

    def batch(self, route: str, key: str, **filters: Any) -> Iterator[Any]:
        """The same for a list that takes its filters in the body of a POST, and so takes many ids at once."""
        body = filters | {"order_by": "id", "page_limit": 100}
        return _pages(key, lambda offset: self.call("POST", route, body | {"page_offset": offset}))

    def set_variable(self, key: str, value: str) -> None:
        variable = {"key": key, "value": value}
        if self.call("POST", "variables", variable, allow=[409]) is None:
            self.call("PATCH", path("variables", key), variable)

    def _discard(self, token: str) -> bool:
        """Forgets a token that was refused, unless another thread has replaced it. False if it is a fixed one."""
        with _LOGGING_IN:
            if _tokens.get(self.url) == token:
                del _tokens[self.url]
        return not _fixed_token()

    def _token(self) -> str:
        if token := _fixed_token():
            return token
        with _LOGGING_IN:
            if self.url not in _tokens and (command := os.environ.get("AIRFLOW_TOKEN_COMMAND")):
                _tokens[self.url] = _run_token_command(command)
            if self.url not in _tokens:
                login = {key: os.environ.get(f"AIRFLOW_{key.upper()}") for key in ("username", "password")}
                if not all(login.values()):
                    raise Unreachable(f"There are no credentials for Airflow at {self.url}. {_LOGIN}")
                status, reply = self._send("POST", "/auth/token", login, "")
                if status >= 300:
                    raise Unreachable(f"Airflow at {self.url} refuses {login['username']} with {status}. {_LOGIN}")
                _tokens[self.url] = reply["access_token"]
            return _tokens[self.url]

    def _send(self, method: str, address: str, body: Any, token: str) -> tuple[int, Any]:
        """A redirect is not followed, so that the token and the password go nowhere else."""
        headers = {"Accept": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        try:
            reply = _pool(self.url).request(
                method, self.url + address, json=body, headers=headers, retries=_RETRIES, redirect=False, timeout=120
            )
            if reply.status < 300 or (400 <= reply.status < 500 and reply.status != 429):
                return reply.status, json.loads(reply.data or "{}")
            cause = f"status {reply.status}"
        except urllib3.exceptions.HTTPError as error:
            cause = str(getattr(error, "reason", None) or error).rpartition("): ")[2]
        except ValueError:
            cause = "its reply is not JSON"
        fix = "Check that `target.url` is the API server of Airflow 3, or try again later."
        raise Unreachable(f"Airflow at {self.url} does not answer: {cause}. {fix}")
