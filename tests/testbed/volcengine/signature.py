"""Verifies a request's signature, without the SDK's signer."""

import hashlib
import hmac
import re
from datetime import UTC, datetime
from urllib.parse import parse_qsl, quote, urlsplit

from tests.testbed.volcengine.protocol import Refusal, check

AUTHORIZATION = re.compile(
    r"HMAC-SHA256 Credential=([^/]*)/(\d{8}/[^/]*/[^/]+/request), SignedHeaders=([^,]+), Signature=([0-9a-f]{64})"
)
CLOCK_SKEW_SECONDS = 900


def verify(target, headers, payload, *, access_key, secret_key, region):
    """Returns the service that the POST was signed for."""
    check("Authorization" in headers, "The request is not signed", "MissingAuthenticationToken")
    match = AUTHORIZATION.fullmatch(headers["Authorization"])
    check(match, "The Authorization header is malformed", "InvalidAuthorization")
    key_id, scope, names, signature = match.groups()
    day, signed_region, service, _ = scope.split("/")
    check(key_id == access_key, "The access key is unknown", "InvalidAccessKey")
    check(signed_region == region, f"The region '{signed_region}' is not served here", "InvalidCredential")
    date = headers.get("X-Date", "")
    try:
        age = datetime.now(UTC) - datetime.strptime(date, "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)
    except ValueError:
        raise Refusal("InvalidTimestamp", "X-Date is malformed") from None
    check(abs(age.total_seconds()) < CLOCK_SKEW_SECONDS and date[:8] == day, "X-Date is stale", "InvalidTimestamp")

    present = {name.lower() for name in headers}
    signed = sorted({"content-type", "host"} | {name for name in present if name.startswith("x-")})
    check(names.split(";") == signed, f"The signed headers must be {signed}", "SignatureDoesNotMatch")
    url = urlsplit(target)
    query = "&".join(f"{quote(key, safe='')}={quote(value, safe='')}" for key, value in sorted(parse_qsl(url.query)))
    block = "".join(f"{name}:{headers[name]}\n" for name in signed)
    canonical = "\n".join(["POST", url.path, query, block, names, hashlib.sha256(payload).hexdigest()])
    text = "\n".join(["HMAC-SHA256", date, scope, hashlib.sha256(canonical.encode()).hexdigest()])
    digest = secret_key.encode()
    for part in [*scope.split("/"), text]:
        digest = hmac.digest(digest, part.encode(), "sha256")
    check(digest.hex() == signature, "The signature does not match", "SignatureDoesNotMatch")
    return service
