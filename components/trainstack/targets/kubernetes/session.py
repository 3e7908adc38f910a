"""A logged-in connection to a cluster: its address, its TLS settings, its proxy and the user's credentials."""

import shutil
import ssl
import threading
import time
import urllib.parse
import urllib.request
from typing import Any

import urllib3

from trainstack.common.errors import Unreachable, missing_extra
from trainstack.targets.kubernetes.kubeconfig import Context, read_context

_FAILURE_KEPT_SECONDS = 5
_POOL_SIZE = 64


class Session:
    def __init__(self, kubeconfig: str, context_name: str, extra: str) -> None:
        try:
            from kubernetes import client
        except ImportError:
            raise missing_extra("This target", extra) from None
        context, self._settings = read_context(kubeconfig, context_name), client.Configuration()
        if context and (login := context.user.get("exec")) and not shutil.which(login.get("command", "")):
            hint = " ".join(str(login.get("installHint") or "Install it.").split())
            raise Unreachable(f"The kubeconfig logs in with `{login.get('command')}`, which is not there. {hint}")
        try:
            _load_credentials(context, self._settings)
            self.host = str(self._settings.host).rstrip("/")
            self.host = self.host if "://" in self.host else f"https://{self.host}"
            self.pool = _pool(self.host, context.cluster if context else {}, self._settings)
        except Exception as error:  # A malformed entry raises whatever its reader meets, and may quote a credential.
            is_about_a_file = isinstance(error, OSError) or str(error).startswith("File does not exist")
            cause = error if is_about_a_file else type(error).__name__
            raise Unreachable(f"There is no usable kubeconfig ({cause}). Check it with `kubectl version`.") from None
        if context and "exec" in context.user and not (self._settings.api_key or self._settings.cert_file):
            # The library only logs that the program failed, and we would go on as the anonymous user.
            command = context.user["exec"].get("command")
            raise Unreachable(f"`{command}` gave no credentials for the cluster at {self.host}. Log in again.")
        self._impersonation = context.impersonation() if context else []
        self._renewing = threading.Lock()

    def headers(self) -> urllib3.HTTPHeaderDict:
        """The library renews a token here if it knows that to have expired."""
        headers = urllib3.HTTPHeaderDict(self._impersonation)
        with self._renewing:
            for name in list(self._settings.api_key)[:1]:  # The token's name differs between the library's releases.
                headers["Authorization"] = self._settings.get_api_key_with_prefix(name).strip()
        return headers


_sessions: dict[tuple[str, str, str], Session] = {}
_failures: dict[tuple[str, str, str], tuple[float, str]] = {}
_logging_in = threading.Lock()


def shared_session(kubeconfig: str, context: str, extra: str, expired: Session | None = None) -> Session:
    """The process's session for these settings. If that is the `expired` one, the kubeconfig is read again.

    A failure is kept for a moment, so that the runs of a sweep do not each start a login program that fails.
    """
    key = kubeconfig, context, extra
    with _logging_in:
        if _sessions.get(key) is expired:
            _sessions.pop(key, None)
        if key not in _sessions:
            if key in _failures and time.monotonic() < _failures[key][0]:
                raise Unreachable(_failures[key][1])
            try:
                _sessions[key] = Session(*key)
            except Unreachable as error:
                _failures[key] = time.monotonic() + _FAILURE_KEPT_SECONDS, str(error)
                raise
        return _sessions[key]


def _load_credentials(context: Context | None, settings: Any) -> None:
    from kubernetes import config

    if context is None:
        config.load_incluster_config(settings)
    else:
        config.load_kube_config_from_dict(context.as_kubeconfig(), client_configuration=settings, persist_config=False)


def _pool(host: str, cluster: dict[str, Any], settings: Any) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": _POOL_SIZE}
    if host.startswith("https:"):
        options |= {"ssl_context": _tls(settings), "server_hostname": cluster.get("tls-server-name")}
        options |= {} if settings.verify_ssl else {"cert_reqs": ssl.CERT_NONE}
    if not (written := cluster.get("proxy-url") or proxy_from_environment(host)):
        return urllib3.PoolManager(**options)
    proxy = urllib3.util.parse_url(written if "://" in written else f"http://{written}")
    if proxy.scheme in ("socks5", "socks5h"):
        from urllib3.contrib.socks import SOCKSProxyManager

        # As with kubectl, it is the proxy that resolves the cluster's name.
        return SOCKSProxyManager(proxy._replace(scheme="socks5h").url, **options)
    login = urllib3.make_headers(proxy_basic_auth=urllib.parse.unquote(proxy.auth)) if proxy.auth else None
    return urllib3.ProxyManager(proxy._replace(auth=None).url, proxy_headers=login, **options)


def proxy_from_environment(url: str) -> str | None:
    """The proxy that HTTPS_PROXY and NO_PROXY give. Like kubectl, it uses none for this machine itself."""
    from requests.utils import should_bypass_proxies

    is_here = should_bypass_proxies(url, "127.0.0.0/8,localhost,::1")
    if is_here or should_bypass_proxies(url, None):
        return None
    return urllib.request.getproxies_environment().get(url.partition(":")[0])


def _tls(settings: Any) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    # From Python 3.13 on, the default refuses the certificates of older clusters, which kubectl accepts.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not settings.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    if settings.cert_file:
        tls.load_cert_chain(settings.cert_file, settings.key_file)
    return tls
