"""URLs, and which proxy leads to one. No error quotes a URL: its user, password and query may be keys."""

from __future__ import annotations

import os
import re
from base64 import b64encode
from functools import lru_cache
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes, urlsplit

from taktio.http.errors import InvalidRequest, ProxyError, UnsupportedScheme

_PORTS = {"http": 80, "https": 443}
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_HOST = re.compile(r"(?ai)([\w~-]{1,63}\.)*[\w~-]{1,63}\.?|[0-9a-f]*:[0-9a-f:.]+(%[\w.-]+)?")
_KEPT_IN_TARGET = "%/?:@!$&'()*+,;=[]|"


class Origin(NamedTuple):
    """Where a connection leads. `tls_name` is the name to expect in the certificate, if not `host`."""

    scheme: str
    host: str
    port: int
    tls_name: str | None = None

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        return self.address.removesuffix(f":{_PORTS[self.scheme]}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


class Url(NamedTuple):
    origin: Origin
    target: bytes
    authorization: bytes | None  # From the user and password.

    def __repr__(self) -> str:
        return f"{self.origin}{self.target.partition(b'?')[0].decode()}"


@lru_cache(256)
def origin_of(scheme: str, host: str, port: int | None, tls_name: str | None = None) -> Origin:
    if scheme not in _PORTS:
        raise UnsupportedScheme("a URL must start with http:// or https://")
    if not _HOST.fullmatch(host):
        raise InvalidRequest("a URL needs a host name or an IP address after its scheme")
    if port is not None and not 0 <= port <= 65535:
        raise InvalidRequest("a URL's port must be from 0 to 65535")
    return Origin(scheme, host, _PORTS[scheme] if port is None else port, tls_name and _ascii(tls_name))


def _ascii(host: str) -> str:
    if host.isascii():
        return host
    import idna  # Python's own codec is IDNA 2003, which turns straße into another name, strasse.

    return idna.encode(host, uts46=True).decode()


def parse(url: str) -> Url:
    if found := _CONTROL.search(url):  # urlsplit would drop some of them in silence.
        raise InvalidRequest(
            f"a URL cannot hold a line break or other control character, and has {found[0]!r} "
            f"at position {found.start()}; strip or percent-encode it"
        )
    try:
        parts = urlsplit(url.strip())
        host, port = _ascii(parts.hostname or ""), parts.port
        target = quote((parts.path or "/") + (parts.query and "?") + parts.query, _KEPT_IN_TARGET)
    except ValueError:
        raise InvalidRequest(
            "the URL's host or port is malformed; percent-encode any '/', '#' or '?' in a password"
        ) from None
    authorization = None
    if parts.username or parts.password:
        authorization = basic(unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or ""))
    return Url(origin_of(parts.scheme, host, port), target.encode(), authorization)


def basic(user: bytes, password: bytes) -> bytes:
    return b"Basic " + b64encode(user + b":" + password)


class Proxy(NamedTuple):
    origin: Origin
    lines: bytes  # Headers for the proxy alone.

    def __repr__(self) -> str:
        return f"<Proxy {self.origin}>"


def parse_proxy(url: str, source: str) -> Proxy:
    try:
        origin, _, authorization = parse(url if "://" in url else f"http://{url}")
    except UnsupportedScheme:
        raise ProxyError(
            f"{source} must be an http:// or https:// proxy; SOCKS is served only through http.Httpx2Client"
        ) from None
    except InvalidRequest as error:
        raise ProxyError(f"{source} is not a proxy's URL: {error}") from None
    return Proxy(origin, b"Proxy-Authorization: %b\r\n" % authorization if authorization else b"")


def proxy_variable(origin: Origin) -> tuple[str, str]:
    """The name and value of the one that applies, or two empty strings."""
    for name in (f"{origin.scheme}_proxy", "all_proxy"):
        if url := _variable(name):
            exempt = _variable("no_proxy").lower().replace(",", " ").split()
            return ("", "") if any(_covers(entry, origin) for entry in exempt) else (name.upper(), url)
    return "", ""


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
