"""What all actions share: refusals, ids, times, names, dry runs and pages."""

import random
import re
import string
from datetime import UTC, datetime

STATUSES = {
    "MissingParameter": (400,),
    "InvalidAuthorization": (400,),
    "InvalidCredential": (400,),
    "InvalidTimestamp": (400, 403),
    "InvalidAccessKey": (401,),
    "SignatureDoesNotMatch": (401,),
    "MissingAuthenticationToken": (401,),
    "AccessDenied": (403,),
    "InvalidActionOrVersion": (404,),
    "ServiceNotFound": (404,),
    "FlowLimitExceeded": (429,),
    "InternalError": (500,),
    "ServiceUnavailableTemp": (503,),
    # The real status of these is unknown, so each code takes its statuses in turn.
    "DryRunOperation": (400, 200, 412),
    "ResourceNotFound": (404, 200, 400),
    "InvalidParameter": (400, 200),
    "InvalidState": (400, 200, 409),
    "CustomTaskNotInTerminalState": (400, 200, 409),
    "ResourceInUse": (409, 200, 400),
    "QuotaExceeded": (400, 200, 403),
}
LETTERS = "A-Za-z\u4e00-\u9fff"


class Refusal(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code, self.message = code, message


def check(condition, message, code="InvalidParameter"):
    if not condition:
        raise Refusal(code, message)


def required(document, key, where=""):
    check(document.get(key) not in (None, "", []), f"{where}{key} is required", "MissingParameter")
    return document[key]


def find(documents, identifier, kind):
    check(identifier in documents, f"The {kind} {identifier} does not exist", "ResourceNotFound")
    return documents[identifier]


def end_dry_run(body):
    """Call between the last check and the first change."""
    check(not body.get("DryRun"), "The request passed its checks, but DryRun is set", "DryRunOperation")


def check_name_and_description(body):
    if "Name" in body:
        check(re.fullmatch(f"[{LETTERS}0-9_-]{{1,200}}", body["Name"]), "Name takes 1 to 200 letters, digits, - and _")
    check(len(body.get("Description", "")) <= 500, "Description takes at most 500 characters")


def check_priority(priority):
    check(priority in (None, 2, 4, 6), f"Priority is {priority}, but must be 2, 4 or 6")


def new_id(prefix):
    suffix = "".join(random.SystemRandom().choices(string.ascii_lowercase + string.digits, k=5))
    return f"{prefix}-{datetime.now(UTC):%Y%m%d%H%M%S}-{suffix}"


def now():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def contains(text, part):
    return part.lower() in text.lower()


def page(oldest_first, body, key="Items"):
    number, size = body.get("PageNumber", 1), body.get("PageSize", 10)
    check(number >= 1, "PageNumber starts at 1")
    check(1 <= size <= 100, "PageSize is out of range")
    items = oldest_first if body.get("SortOrder") == "Ascend" else oldest_first[::-1]
    found = items[(number - 1) * size : number * size]
    return {key: found, "PageNumber": number, "PageSize": size, "TotalCount": len(items)}
