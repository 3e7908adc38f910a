"""Whatever kubeconfig works for kubectl works for us. The servers and proxies are the tests' own, on loopback."""

import base64
import json
import os
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from tests.harness.canned_cluster import CUT, CannedCluster
from tests.harness.relay import Relay
from trainstack.common.errors import Unreachable
from trainstack.targets.kubernetes import session
from trainstack.targets.kubernetes.api import Api, KubernetesConnection
from trainstack.targets.kubernetes.pod_log import PodLog

NAME = "cluster.invalid"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """A CA without a key usage, and certificates without its key's id: Python 3.13 refuses both by default."""
    folder = tmp_path_factory.mktemp("pki")
    new = [
        "openssl",
        "req",
        "-config",
        os.devnull,
        "-x509",
        "-nodes",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
    ]
    signed = [
        "-CA",
        "ca.crt",
        "-CAkey",
        "ca.key",
        "-addext",
        f"subjectAltName=DNS:{NAME}",
        "-addext",
        "authorityKeyIdentifier=none",
    ]
    for name in ("ca", "server", "old", "new"):
        more = ["-addext", "basicConstraints=critical,CA:TRUE"] if name == "ca" else signed
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*new, *files, *more], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def cluster(pki, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(session, "_sessions", {})
    monkeypatch.setattr(session, "_failures", {})
    monkeypatch.chdir(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "ca.crt")
    tls.load_cert_chain(pki / "server.crt", pki / "server.key")
    tls.verify_mode, tls.verify_flags = ssl.CERT_OPTIONAL, ssl.VERIFY_DEFAULT
    with CannedCluster(tls) as made:
        made.answers["/version"] = {"major": "1"}
        made.trusted = {"certificate-authority": str(pki / "ca.crt"), "tls-server-name": NAME}
        yield made


def api_for(cluster, user=None, **keys):
    kubeconfig = cluster.kubeconfig(user, **cluster.trusted | keys)
    return Api(KubernetesConnection("volcano", "default", "", json.dumps(kubeconfig)))


def plugin(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": str(path)}}


def credential(**status):
    return json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status})


def test_the_servers_certificate_is_checked_unless_the_kubeconfig_says_not_to(cluster):
    assert api_for(cluster).get("/version")
    with pytest.raises(Unreachable, match="mismatch"):
        api_for(cluster, **{"tls-server-name": "other.invalid"}).get("/version")
    with pytest.raises(Unreachable, match="certificate verify failed"):
        api_for(cluster, **{"certificate-authority": None}).get("/version")
    assert api_for(cluster, **{"certificate-authority": None, "insecure-skip-tls-verify": True}).get("/version")


def test_a_client_certificate_and_a_password_in_the_file_itself(cluster, pki):
    data = {name: base64.b64encode((pki / name).read_bytes()).decode() for name in ("ca.crt", "new.crt", "new.key")}
    user = {
        "client-certificate-data": data["new.crt"],
        "client-key-data": data["new.key"],
        "username": "a",
        "password": "b",
    }
    cluster.answers["/me"] = lambda request: {"name": request.connection.getpeercert()["subject"][0][0][1]}
    trusted = {"certificate-authority": None, "certificate-authority-data": data["ca.crt"]}
    assert api_for(cluster, user, **trusted).get("/me") == {"name": "new"}
    assert cluster.requests[-1].headers["Authorization"] == "Basic YTpi"


def test_impersonation(cluster):
    user = {"token": "t", "as": "ada", "as-groups": ["a", "b"], "as-user-extra": {"example.com/team": ["x"]}}
    api_for(cluster, user).get("/version")
    headers = cluster.requests[-1].headers
    assert (headers["Authorization"], headers["Impersonate-User"]) == ("Bearer t", "ada")
    assert headers.get_all("Impersonate-Group") == ["a", "b"] and headers["Impersonate-Extra-example.com%2Fteam"] == "x"


@pytest.mark.parametrize("way", ["http://a:b%40@{}", "socks5://{}", "HTTPS_PROXY"])
def test_a_proxy_is_used_and_resolves_the_name(cluster, monkeypatch, way):
    with Relay(cluster.server_port) as proxy:
        if way == "HTTPS_PROXY":
            monkeypatch.setenv(way, proxy.address)
        given = {} if way == "HTTPS_PROXY" else {"proxy-url": way.format(proxy.address)}
        assert api_for(cluster, server=f"https://{NAME}", **given).get("/version")
        assert NAME in proxy.asked[0] and ("Basic YTpiQA==" in proxy.asked[0]) == ("@" in way)


@pytest.mark.parametrize(
    ("host", "direct"),
    [("api.corp.invalid", True), ("10.1.2.3:6443", True), ("127.0.0.1:6443", True), ("localhost", True), (NAME, False)],
)
def test_no_proxy(cluster, monkeypatch, host, direct):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid")
    monkeypatch.setenv("NO_PROXY", ".corp.invalid, 10.0.0.0/8")
    assert (session.proxy_from_environment(f"https://{host}") is None) == direct


@pytest.mark.parametrize("source", ["tokenFile", "exec", "certificate"])
def test_credentials_that_expire_without_notice_are_read_again(cluster, tmp_path, pki, source):
    def issue(name):
        keys = {
            "clientCertificateData": (pki / f"{name}.crt").read_text(),
            "clientKeyData": (pki / f"{name}.key").read_text(),
        }
        texts = {"tokenFile": f"{name}\n", "exec": credential(token=name), "certificate": credential(**keys)}
        (tmp_path / "issued").write_text(texts[source])

    def answer(request):
        shown = f"{request.headers['Authorization']} {(request.connection.getpeercert() or {}).get('subject')}"
        return {"major": "1"} if valid in shown else 401

    cluster.answers["/version"], valid = answer, "old"
    issue("old")
    user = (
        {"tokenFile": "issued", "token": "old"} if source == "tokenFile" else plugin(tmp_path / "login", "cat issued")
    )
    api = api_for(cluster, user)
    assert api.get("/version")
    valid = "new"
    with pytest.raises(Unreachable, match="Log in again"):
        api.get("/version")
    issue("new")
    assert api.get("/version")


def test_a_login_program_that_fails_is_named_and_is_tried_again_later(cluster, tmp_path, monkeypatch):
    api = api_for(cluster, plugin(tmp_path / "sso", "echo >>calls; cat issued"))
    for _ in range(3):
        with pytest.raises(Unreachable, match=r"sso` gave no credentials.*Log in again"):
            api.get("/version")
    assert cluster.requests == [] and (tmp_path / "calls").read_text() == "\n"
    (tmp_path / "issued").write_text(credential(token="t"))
    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: float("inf")))
    assert api.get("/version")


def test_a_login_program_that_is_not_installed_comes_with_its_hint(cluster):
    with pytest.raises(Unreachable, match=r"`no-such-login`, which is not there. Get it from us"):
        api_for(cluster, {"exec": {"command": "no-such-login", "installHint": "Get it\nfrom us"}}).get("/version")


def test_several_files_are_merged_as_kubectl_does(cluster, tmp_path, pki, monkeypatch):
    """The first file that has a thing wins, an empty or missing one is skipped, and a path is taken from its file."""
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "ca.crt").write_bytes((pki / "ca.crt").read_bytes())
    first = cluster.kubeconfig(**cluster.trusted | {"certificate-authority": "ca.crt"}) | {"users": None}
    second = cluster.kubeconfig({"token": "second"}, server="https://127.0.0.1:1") | {"current-context": "other"}
    for name, content in {"empty": "", "a/first": json.dumps(first), "second": json.dumps(second)}.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setenv("KUBECONFIG", "empty:missing:a/first:second")
    assert Api(KubernetesConnection("volcano", "default", "", "")).get("/version")
    assert cluster.requests[-1].headers["Authorization"] == "Bearer second"
    with pytest.raises(Unreachable, match=r"no context caned.*Did you mean `canned`"):
        Api(KubernetesConnection("volcano", "default", "caned", "")).get("/version")


def test_a_malformed_kubeconfig_is_not_quoted(cluster):
    with pytest.raises(Unreachable, match="malformed") as raised:
        Api(KubernetesConnection("volcano", "default", "", "users:\n- {token: hunter2\n")).get("/version")
    assert "hunter2" not in str(raised.value)


def stamped(second, text, fraction=1):
    return f"2026-01-01T00:00:{second:02}.{fraction:09}Z {text}\n".encode()


def test_a_log_goes_on_after_a_cut_without_a_gap_or_a_repeat(cluster):
    lines = [stamped(1, "[trainstack] run 'a'"), stamped(5, "same"), stamped(5, "same"), stamped(5, "same")]
    lines += [stamped(4, "late", 999), stamped(6, "long line"), stamped(9, "last").rstrip()]
    replies = [[*lines[:3], CUT], [*lines[1:5], lines[5][:-4]], lines[1:]]
    cluster.answers["/log"] = lambda request: replies.pop(0)
    log, seen = PodLog(api_for(cluster), "/log", "/out/log"), []
    with pytest.raises(Unreachable, match="the stream was cut"):
        seen.extend(log.read_on(True, False))
    seen += [*log.read_on(True, False), *log.read_on(False, True)]
    assert b"".join(seen) == b"[trainstack] run 'a'\nsame\nsame\nsame\nlate\nlong line\nlast"
    assert cluster.requests[-1].query["sinceTime"] == "2026-01-01T00:00:04+00:00"


def test_lines_that_rotation_has_taken_are_said_to_be_missing(cluster):
    replies = [[stamped(1, "step 70")], [stamped(50, "step 90")]]
    cluster.answers["/log"] = lambda request: replies.pop(0)
    log = PodLog(api_for(cluster), "/log", "/out/log")
    for expected in (b"step 70\n", b"step 90\n"):
        notice, line = log.read_on(True, False)
        assert b"may be missing" in notice and b"/out/log" in notice and line == expected
