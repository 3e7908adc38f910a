"""Fetches a snapshot from an S3-compatible bucket.

The node signs its own request, because a link signed at submission would expire while the run is queued.
"""

from __future__ import annotations

import hashlib
import hmac
import http.client
import shutil
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path

from .errors import Failure

_PAUSES_SECONDS = (1, 2, 4, 8)


def download(url: str, region: str, keys: Mapping[str, str], destination: Path, pause: Callable[[float], None]) -> None:
    """`keys` has ACCESS_KEY and SECRET_KEY, and may have SESSION_TOKEN."""
    if not keys.get("ACCESS_KEY") or not keys.get("SECRET_KEY"):
        raise Failure(f"cannot fetch the code from {url}: the node was given no keys for the bucket")
    for seconds in (*_PAUSES_SECONDS, None):
        request = urllib.request.Request(url, headers=signed_headers(url, region, keys, time.gmtime()))
        try:
            with urllib.request.urlopen(request, timeout=60) as reply, destination.open("wb") as file:
                shutil.copyfileobj(reply, file)
                if reply.length:
                    raise http.client.IncompleteRead(b"", reply.length)
            return
        except (OSError, http.client.HTTPException) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
            if refused or seconds is None:
                raise Failure(f"cannot fetch the code from {url}: {error}") from None
            pause(seconds)


def signed_headers(url: str, region: str, keys: Mapping[str, str], now: time.struct_time) -> dict[str, str]:
    """Signature Version 4 for a GET without a query. The URL's path is already encoded."""
    parts, stamp = urllib.parse.urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", now)
    no_body = hashlib.sha256(b"").hexdigest()
    headers = {"host": parts.netloc, "x-amz-content-sha256": no_body, "x-amz-date": stamp}
    if keys.get("SESSION_TOKEN"):
        headers["x-amz-security-token"] = keys["SESSION_TOKEN"]
    names, scope = ";".join(headers), [stamp[:8], region, "s3", "aws4_request"]
    request = ["GET", parts.path, "", *(f"{name}:{value}" for name, value in headers.items()), "", names, no_body]
    summary = ["AWS4-HMAC-SHA256", stamp, "/".join(scope), hashlib.sha256("\n".join(request).encode()).hexdigest()]
    signature = f"AWS4{keys['SECRET_KEY']}".encode()
    for text in (*scope, "\n".join(summary)):
        signature = hmac.digest(signature, text.encode(), "sha256")
    credential = "/".join([keys["ACCESS_KEY"], *scope])
    proof = f"Credential={credential}, SignedHeaders={names}, Signature={signature.hex()}"
    return {**headers, "authorization": f"AWS4-HMAC-SHA256 {proof}"}
