"""HTTP/1.1 and server-sent events over taktio's operations, and drop-in transports for httpx and httpx2."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from taktio.http.errors import (
    ConnectError,
    DecodingError,
    HttpError,
    InvalidRequest,
    NetworkError,
    ProtocolError,
    ProxyError,
    StatusError,
    TimedOut,
    TlsError,
    TooLarge,
    Truncated,
)
from taktio.http.pool import Pool
from taktio.http.request import Request, Timeout
from taktio.http.response import Event, Headers, Response
from taktio.http.streams import BodyStream, EventStream, events, stream

if TYPE_CHECKING:
    from taktio.http.for_httpx import HttpxTransport
    from taktio.http.for_httpx2 import Httpx2Transport

__all__ = [
    "BodyStream",
    "ConnectError",
    "DecodingError",
    "Event",
    "EventStream",
    "Headers",
    "HttpError",
    "Httpx2Transport",
    "HttpxTransport",
    "InvalidRequest",
    "NetworkError",
    "Pool",
    "ProtocolError",
    "ProxyError",
    "Request",
    "Response",
    "StatusError",
    "TimedOut",
    "Timeout",
    "TlsError",
    "TooLarge",
    "Truncated",
    "events",
    "stream",
]

_LIBRARIES = {"HttpxTransport": "httpx", "Httpx2Transport": "httpx2"}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        library = _LIBRARIES.get(name)
        if library is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"taktio.http.for_{library}"), name)
        except ModuleNotFoundError as error:
            error.add_note(f"{name} needs {library}: pip install {library}")
            raise
