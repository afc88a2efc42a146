"""HTTP connections that trust the certificates and use the proxies that kubectl would."""

import contextlib
import ssl
from ipaddress import ip_address
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import urllib3

# Idle connections kept for reuse. Any number can be open at once.
IDLE_CONNECTIONS = 10


class Tls(NamedTuple):
    ca_file: str | None = None
    ca_data: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    server_name: str | None = None
    verify: bool = True


def pool_for(url: str, tls: Tls, proxy: str | None = None) -> urllib3.PoolManager:
    """Prepare connections to `url`. Raises OSError for a bad certificate file, or ValueError."""
    options: dict[str, Any] = {"maxsize": IDLE_CONNECTIONS}
    if url.startswith("https:"):
        context = tls_context(tls)
        options |= {"ssl_context": context, "cert_reqs": context.verify_mode}
        options |= {"server_hostname": tls.server_name} if tls.server_name else {}
    if not (proxy := proxy or _environment_proxy(url)):
        return urllib3.PoolManager(**options)
    try:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    except ValueError:  # its text would quote the proxy's password
        raise ValueError("the proxy's address is not a URL") from None
    username, password = _unquoted(address.auth) if address.auth else (None, None)
    address = address._replace(auth=None)
    if address.scheme in ("socks5", "socks5h"):
        from urllib3.contrib.socks import SOCKSProxyManager

        # Go always lets the proxy resolve names. urllib3 does that only for socks5h.
        return SOCKSProxyManager(
            address._replace(scheme="socks5h").url, username, password, **options
        )
    if address.scheme not in ("http", "https"):
        raise ValueError(f"the proxy's scheme must be http, https or socks5, not {address.scheme}")
    login = urllib3.make_headers(proxy_basic_auth=username and f"{username}:{password}")
    options["proxy_ssl_context"] = options.get("ssl_context")
    return urllib3.ProxyManager(address.url, proxy_headers=login, **options)


def _unquoted(auth: str) -> tuple[str, str]:
    username, _, password = auth.partition(":")
    return unquote(username), unquote(password)


def tls_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca_file, cadata=tls.ca_data)
    # From Python 3.13 the default refuses a CA with no key usage or key identifier, as older
    # clusters have. Go accepts those, and also an intermediate certificate as the CA.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not tls.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if tls.cert_file:
        context.load_cert_chain(tls.cert_file, tls.key_file)
    return context


def _environment_proxy(url: str) -> str | None:
    """Apply HTTPS_PROXY, HTTP_PROXY and NO_PROXY. As in Go, loopback is never proxied."""
    # Unlike urllib, requests understands the address ranges that clusters put in NO_PROXY.
    from requests.utils import get_environ_proxies

    address = urlsplit(url)
    with contextlib.suppress(ValueError):
        if address.hostname == "localhost" or ip_address(address.hostname or "").is_loopback:
            return None
    proxy: str | None = get_environ_proxies(url).get(address.scheme)
    return proxy
