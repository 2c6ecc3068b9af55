"""Which proxy, if any, leads to an origin."""

from __future__ import annotations

import os
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from taktio.http import urls
from taktio.http.errors import InvalidRequest, ProxyError, UnsupportedScheme
from taktio.http.urls import Origin


class Proxy(NamedTuple):
    origin: Origin
    lines: bytes  # Headers for the proxy alone.

    def __repr__(self) -> str:
        return f"<Proxy {self.origin}>"


def parse(url: str, source: str) -> Proxy:
    try:
        origin, _, authorization = urls.parse(url if "://" in url else f"http://{url}")
    except UnsupportedScheme:
        raise ProxyError(f"{source} must be an http:// or https:// proxy; SOCKS is not served") from None
    except InvalidRequest as error:
        raise ProxyError(f"{source} is not a proxy's URL: {error}") from None
    return Proxy(origin, b"Proxy-Authorization: %b\r\n" % authorization if authorization else b"")


def from_environment(origin: Origin) -> Proxy | None:
    for name in (f"{origin.scheme}_proxy", "all_proxy"):
        if url := _variable(name):
            exempt = _variable("no_proxy").lower().replace(",", " ").split()
            return None if any(_covers(entry, origin) for entry in exempt) else parse(url, name.upper())
    return None


def _variable(name: str) -> str:
    # Under CGI, whoever sends a Proxy header sets HTTP_PROXY.
    forgeable = name == "http_proxy" and "REQUEST_METHOD" in os.environ
    return os.environ.get(name, "" if forgeable else os.environ.get(name.upper(), "")).strip()


def _covers(entry: str, origin: Origin) -> bool:
    """Whether an entry of NO_PROXY does: `*`, a domain with its subdomains, an address or a network."""
    if entry == "*":
        return True
    entry = entry.removeprefix(f"{origin.scheme}://")
    if entry == origin.address:
        return True
    try:
        return ip_address(origin.host) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.removesuffix(f":{origin.port}").lstrip("*.")
        return f".{origin.host}".endswith(f".{domain}")
