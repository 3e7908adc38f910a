"""A job's command: a few lines of Python that get the bundle with the launcher, and start that."""

import hashlib
import shlex

from trainstack.archives.runtime import IMPORTS, UNPACK

PART = "TRAINSTACK_PART_"
STORE = "TRAINSTACK_STORE_"

_GATHER = f'parcel = "".join(os.environ.pop(name) for name in sorted(os.environ) if name.startswith("{PART}"))\n'
_READ = """\
with open(source, "rb") as file:
    data = file.read()
"""
# This is `node.store.download` in short, since the launcher is not there yet.
_DOWNLOAD = f"""\
import hmac, time, urllib.parse, urllib.request
access, secret = (os.environ["{STORE}" + name].strip() for name in ("ACCESS_KEY", "SECRET_KEY"))
token = os.environ.get("{STORE}SESSION_TOKEN", "").strip()
url, empty = urllib.parse.urlsplit(source), hashlib.sha256().hexdigest()
for pause in (1, 2, 4, 8, 0):
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {{"host": url.netloc, "x-amz-content-sha256": empty, "x-amz-date": now}}
    if token:
        headers["x-amz-security-token"] = token
    names, scope = ";".join(headers), [now[:8], region, "s3", "aws4_request"]
    text = "\\n".join(["GET", url.path, "", *map(":".join, headers.items()), "", names, empty])
    text = "\\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256(text.encode()).hexdigest()])
    key = ("AWS4" + secret).encode()
    for part in (*scope, text):
        key = hmac.digest(key, part.encode(), "sha256")
    proof = ("/".join([access, *scope]), names, key.hex())
    headers["authorization"] = "AWS4-HMAC-SHA256 Credential=%s, SignedHeaders=%s, Signature=%s" % proof
    try:
        data = urllib.request.urlopen(urllib.request.Request(source, headers=headers), timeout=60).read()
        break
    except Exception as error:
        if not pause:
            sys.exit("cannot fetch %s: %s. Check code_store, or set target.send_through." % (source, error))
        time.sleep(pause)
"""
_FIND = """\
if not os.path.exists(source):
    sys.exit(source + " is not on this node. Check target.local_paths, or set target.send_through.")
"""
_VERIFY = """\
if hashlib.sha256(data).hexdigest() != digest:
    sys.exit(source + " has changed since the job was submitted. Submit the run again.")
parcel = base64.b64encode(data)
"""


def from_variables(python: str) -> str:
    return _command(python, _GATHER)


def from_file(python: str, path: str, bundle: bytes) -> str:
    return _command(python, _naming(path, bundle) + _FIND + _READ + _VERIFY)


def from_bucket(python: str, url: str, region: str, bundle: bytes) -> str:
    return _command(python, f"{_naming(url, bundle)}region = {region!a}\n{_DOWNLOAD}{_VERIFY}")


def _naming(source: str, bundle: bytes) -> str:
    return f"import hashlib\nsource, digest = {source!a}, {hashlib.sha256(bundle).hexdigest()!a}\n"


def _command(python: str, get_bundle: str) -> str:
    return f"exec {shlex.quote(python)} -c {shlex.quote(IMPORTS + get_bundle + UNPACK)}"
