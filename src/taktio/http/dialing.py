"""Opening a connection: TCP, then the proxy's tunnel, then TLS."""

from __future__ import annotations

import errno
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import chain, zip_longest

from taktio import Event, race, timeout
from taktio.http import urls
from taktio.http.connection import HttpConnection, TlsLayer
from taktio.http.errors import ConnectError, HttpError, ProxyError, TlsError
from taktio.http.urls import Origin, Proxy
from taktio.ops import Connect, Resolve
from taktio.ops.network import AddressInfo

_HEAD_START_SECONDS = 0.25  # For each address over the next, as RFC 8305 advises.
StrPath = str | os.PathLike[str]
Verify = bool | StrPath | ssl.SSLContext
Cert = StrPath | tuple[StrPath, StrPath] | tuple[StrPath, StrPath, str]


class Dialer:
    def __init__(self, context: ssl.SSLContext | None, proxy: Proxy | None, trust_env: bool) -> None:
        self.context: Callable[[], ssl.SSLContext] = system_context if context is None else lambda: context
        self.proxy_context: ssl.SSLContext | None = None
        self.proxy = proxy
        self._trust_env = trust_env

    async def dial(self, origin: Origin) -> HttpConnection:
        proxy = self.proxy or (urls.proxy_from_environment(origin) if self._trust_env else None)
        try:
            connection = HttpConnection(await _connect(proxy.origin if proxy else origin), origin)
            try:
                await self._prepare(connection, proxy)
            except BaseException:
                connection.close()
                raise
        except HttpError:
            raise
        except OSError as error:
            raise _explain(
                error, f"{origin} through the proxy {proxy.origin}" if proxy else origin
            ) from error
        return connection

    async def _prepare(self, connection: HttpConnection, proxy: Proxy | None) -> None:
        origin = connection.origin
        if proxy is not None and proxy.origin.scheme == "https":
            await _start_tls(connection, self.proxy_context or self.context(), proxy.origin.host)
        if origin.scheme == "http":
            connection.proxy = proxy
            return
        if proxy is not None:
            await _tunnel(connection, proxy)
        await _start_tls(connection, self.context(), origin.tls_name or origin.host)


async def _connect(origin: Origin) -> socket.socket:
    addresses = await Resolve(origin.host, origin.port)
    if len(addresses) == 1:
        return await _connect_to(addresses[0])
    preferred = [address for address in addresses if address[0] == addresses[0][0]]
    others = [address for address in addresses if address[0] != addresses[0][0]]
    return await _connect_to_any([address for address in chain(*zip_longest(preferred, others)) if address])


async def _connect_to(address: AddressInfo) -> socket.socket:
    sock = socket.socket(*address[:3])
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await Connect(sock, address[4])
    except BaseException:
        sock.close()
        raise
    return sock


async def _connect_to_any(addresses: list[AddressInfo]) -> socket.socket:
    """Try each when the one before has failed or had its head start, so that a dead route costs little."""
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
            connected.append(await _connect_to(addresses[turn]))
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


async def _tunnel(connection: HttpConnection, proxy: Proxy) -> None:
    address, parser = connection.origin.address.encode(), connection.parser
    await connection.send(b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (address, address, proxy.lines))
    parser.expect(b"CONNECT")
    while not parser.done:
        parser.feed(await connection.receive())
        if parser.error is not None:
            raise ProxyError(f"the proxy {proxy.origin} did not open a tunnel: {parser.error}")
    if not 200 <= parser.status < 300:
        advice = "; put the right user:password@ in its URL" if parser.status == 407 else ""
        raise ProxyError(
            f"the proxy {proxy.origin} refused a tunnel to {connection.origin} "
            f"with status {parser.status}{advice}"
        )


async def _start_tls(connection: HttpConnection, context: ssl.SSLContext, name: str) -> None:
    context.set_alpn_protocols(["http/1.1"])  # Each time: an HTTP/2 client may share the context.
    layer, data = TlsLayer(context, name), b""
    while not layer.handshake(data):
        if layer.outgoing.pending:
            await connection.send(layer.outgoing.read())
        if not (data := await connection.receive()):
            raise ConnectionResetError("the server closed the connection during the TLS handshake")
    connection.layers.append(layer)
    await connection.send(b"")


def _explain(error: OSError, where: object) -> ConnectError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return TlsError(
            f"the certificate of {where} cannot be trusted: {error.verify_message}; "
            "if a private CA signed it, name the CA's file in verify= or SSL_CERT_FILE"
        )
    if isinstance(error, ssl.SSLError):
        return TlsError(f"the TLS handshake with {where} failed: {error.reason}; check that it serves https")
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
    elif verify is True:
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
        files = cert if isinstance(cert, tuple) else (cert,)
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
