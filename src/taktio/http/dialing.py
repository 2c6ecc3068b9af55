"""Opening a connection: TCP, then the proxy's tunnel, then TLS."""

from __future__ import annotations

import errno
import os
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, zip_longest
from typing import Any, ClassVar

from taktio import Event, race, timeout
from taktio.http import urls
from taktio.http.connection import HttpConnection, refused_certificate
from taktio.http.errors import ConnectError, HttpError, ProxyError, TimedOut, TlsError, timed_out
from taktio.http.parsing import HTTP2_ADVICE, ResponseParser
from taktio.http.receiving import TlsLayer
from taktio.http.urls import Origin, Proxy
from taktio.ops import Connect, Resolve, Sleep

_HEAD_START_SECONDS = 0.25  # For each address over the next, as RFC 8305 advises.
StrPath = str | os.PathLike[str]
Verify = bool | StrPath | ssl.SSLContext
Cert = StrPath | tuple[StrPath, StrPath] | tuple[StrPath, StrPath, str]


@dataclass
class Dialer:
    """How to open connections. `context` is a function, because making one takes tens of milliseconds."""

    context: Callable[[], ssl.SSLContext]
    proxy: Proxy | None
    trust_env: bool
    proxy_context: Callable[[], ssl.SSLContext] | None = None
    uds: str | None = None
    local_address: str | None = None
    socket_options: Sequence[tuple[Any, ...]] = ()
    retries: int = 0

    connection_class: ClassVar[type[HttpConnection]] = HttpConnection

    def proxy_for(self, origin: Origin) -> Proxy | None:
        if self.proxy is None and self.trust_env and self.uds is None:
            name, url = urls.proxy_variable(origin)
            return urls.parse_proxy(url, name) if url else None
        return self.proxy

    async def dial(self, origin: Origin, seconds: float | None) -> HttpConnection:
        for retry in range(self.retries):
            try:
                return await self._dial_once(origin, seconds)
            except ProxyError:
                raise
            except (ConnectError, TimedOut):
                await self._pause(retry and 0.25 * 2**retry)  # As httpx does: 0, 0.5, 1, 2...
        return await self._dial_once(origin, seconds)

    async def _dial_once(self, origin: Origin, seconds: float | None) -> HttpConnection:
        proxy, connection = self.proxy_for(origin), None
        try:
            async with self.connection_class.limit(seconds):
                sock = await self._open(proxy.origin if proxy else origin, seconds)
                connection = self.connection_class(sock, origin)
                await self._prepare(connection, proxy, seconds)
                return connection
        except BaseException as error:
            if connection is not None:
                connection.close()
            if isinstance(error, HttpError) or not isinstance(error, OSError):
                raise
            if isinstance(error, TimeoutError):
                raise timed_out("connect", origin, seconds) from None
            raise _explain(
                error, f"{origin} through the proxy {proxy.origin}" if proxy else origin
            ) from error

    async def _prepare(self, connection: HttpConnection, proxy: Proxy | None, seconds: float | None) -> None:
        origin = connection.origin
        if proxy is not None and proxy.origin.scheme == "https":
            await _start_tls(connection, (self.proxy_context or self.context)(), proxy.origin.host, seconds)
        if origin.scheme == "http":
            connection.proxy = proxy
            return
        if proxy is not None:
            await _tunnel(connection, proxy, seconds)
        await _start_tls(connection, self.context(), origin.tls_name or origin.host, seconds)

    async def _open(self, origin: Origin, seconds: float | None) -> socket.socket:
        if self.uds is not None:
            return await self._connect_to((socket.AF_UNIX, socket.SOCK_STREAM, 0, "", self.uds), seconds)
        addresses = await self._resolve(origin)
        if self.local_address:
            family = socket.AF_INET6 if ":" in self.local_address else socket.AF_INET
            addresses = [address for address in addresses if address[0] == family] or addresses
        if len(addresses) == 1:
            return await self._connect_to(addresses[0], seconds)
        preferred = [address for address in addresses if address[0] == addresses[0][0]]
        others = [address for address in addresses if address[0] != addresses[0][0]]
        return await self._connect_to_any(list(filter(None, chain(*zip_longest(preferred, others)))), seconds)

    async def _connect_to(self, address: Any, seconds: float | None) -> socket.socket:
        sock = socket.socket(*address[:3])
        try:
            sock.setblocking(False)
            if self.uds is None:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                if self.local_address:
                    sock.bind((self.local_address, 0))
            for option in self.socket_options:
                sock.setsockopt(*option)
            await self._connect(sock, address[4], seconds)
        except BaseException:
            sock.close()
            raise
        return sock

    async def _connect_to_any(self, addresses: list[Any], seconds: float | None) -> socket.socket:
        """Try each when the one before has failed or had its head start, so a dead route costs little."""
        started, failed = [Event() for _ in addresses], [Event() for _ in addresses]
        connected: list[socket.socket] = []

        async def attempt(turn: int) -> None:
            if turn:
                await started[turn - 1].wait()
                with suppress(TimeoutError):
                    async with timeout(_HEAD_START_SECONDS):
                        await failed[turn - 1].wait()
            started[turn].set()
            try:
                connected.append(await self._connect_to(addresses[turn], seconds))
            except OSError:
                failed[turn].set()
                for other in failed:  # Only when all have failed may a failure end the race.
                    await other.wait()
                raise

        try:
            await race(*map(attempt, range(len(addresses))))
            return connected.pop()
        finally:
            for sock in connected:
                sock.close()

    async def _pause(self, seconds: float) -> None:
        await Sleep(seconds)

    async def _resolve(self, origin: Origin) -> list[Any]:
        return await Resolve(origin.host, origin.port)

    async def _connect(self, sock: socket.socket, address: Any, seconds: float | None) -> None:
        await Connect(sock, address)


async def _tunnel(connection: HttpConnection, proxy: Proxy, seconds: float | None) -> None:
    address, parser = connection.origin.address.encode(), ResponseParser(b"CONNECT")
    await connection.send(
        b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (address, address, proxy.lines), seconds
    )
    connection.expect(parser)
    while not parser.ended():
        await connection.wait(seconds)
    if parser.error is not None:
        raise ProxyError(f"the proxy {proxy.origin} did not open a tunnel: {parser.error}")
    if not 200 <= parser.status < 300:
        advice = "; put the right user:password@ in its URL" if parser.status == 407 else ""
        raise ProxyError(
            f"the proxy {proxy.origin} refused a tunnel to {connection.origin} "
            f"with status {parser.status}{advice}"
        )


async def _start_tls(
    connection: HttpConnection, context: ssl.SSLContext, name: str, seconds: float | None
) -> None:
    context.set_alpn_protocols(["http/1.1"])  # Each time: an HTTP/2 client may share the context.
    layer, data = TlsLayer(context, name), b""
    while not layer.handshake(data):
        await connection.send(layer.outgoing.read(), seconds)
        if not (data := await connection.receive(seconds)):
            raise ConnectionResetError("the server closed the connection during the TLS handshake")
        data = connection.decrypt(data)
    connection.layers.append(layer)
    await connection.send(b"", seconds)


def _explain(error: OSError, where: object) -> ConnectError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return TlsError(
            f"the certificate of {where} cannot be trusted: {error.verify_message}; "
            "if a private CA signed it, name the CA's file in verify= or SSL_CERT_FILE"
        )
    if isinstance(error, ssl.SSLError):
        if "no application protocol" in str(error):
            return TlsError(f"{where} refused HTTP/1.1; if it speaks only HTTP/2, {HTTP2_ADVICE}")
        return refused_certificate(error, where) or TlsError(
            f"the TLS handshake with {where} failed: {error.reason}; "
            "check that it serves https, and whether it needs a client certificate"
        )
    advice = "; raise `ulimit -n`, or lower max_connections" if error.errno == errno.EMFILE else ""
    # `Connect`'s own words would name the address again. A resolver's codes are not errnos.
    is_errno = error.errno and not isinstance(error, socket.gaierror)
    cause = os.strerror(error.errno or 0) if is_errno else error.strerror or error
    return ConnectError(f"could not connect to {where}: {cause}{advice}")


def make_context(verify: Verify, cert: Cert | None) -> ssl.SSLContext:
    if isinstance(verify, ssl.SSLContext):
        context = verify
    elif verify is False:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif verify in (True, None):  # httpx takes None too.
        context = ssl.create_default_context()
    elif os.path.isdir(verify):
        context = ssl.create_default_context(capath=verify)
    else:
        try:
            context = ssl.create_default_context(cafile=verify)
        except OSError as error:  # The ssl module does not say which file.
            error.add_note(f"verify must name a PEM file of CA certificates, and is {os.fspath(verify)!r}")
            raise
    if cert is not None:
        files = (cert,) if isinstance(cert, (str, os.PathLike)) else cert
        try:
            context.load_cert_chain(*files)
        except OSError as error:
            names = " and ".join(repr(os.fspath(file)) for file in files[:2])
            error.add_note(f"cert must name a PEM certificate and its private key, and is {names}")
            raise
    return context


def system_context() -> ssl.SSLContext:
    return _system_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@lru_cache(1)
def _system_context(*variables_that_openssl_reads: str | None) -> ssl.SSLContext:
    return ssl.create_default_context()  # Tens of milliseconds, so once, and only for https.
