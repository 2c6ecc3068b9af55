"""TLS in memory: bytes in, bytes out. The socket beneath stays a plain one, which any backend can serve."""

from __future__ import annotations

import os
import ssl
from functools import lru_cache

StrPath = str | os.PathLike[str]
Verify = bool | StrPath | ssl.SSLContext
Cert = StrPath | tuple[StrPath, StrPath] | tuple[StrPath, StrPath, str]

_RECORD_BYTES = 16384


class Tls:
    __slots__ = ("_incoming", "_session", "ended", "outgoing")

    def __init__(self, context: ssl.SSLContext, name: str) -> None:
        self._incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self.outgoing, server_hostname=name.rstrip("."))
        self.ended = False  # Whether the peer has said goodbye.

    def shake(self, data: bytes) -> bool:
        """Advance the handshake, and say whether it is over. Either way, `outgoing` must be sent."""
        self._incoming.write(data)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes) -> bytes:
        if data:
            self._session.write(data)
        return self.outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """All that can be read now: nothing, if `data` does not complete a record."""
        incoming, read = self._incoming, self._session.read
        incoming.write(data)
        records = []
        try:
            while incoming.pending:  # Each read takes one whole record, so none is left inside the session.
                record = read(_RECORD_BYTES)
                if not record:
                    self.ended = True
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        return b"".join(records)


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
