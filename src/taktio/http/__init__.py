"""HTTP/1.1 and server-sent events over taktio's operations, and drop-in clients for httpx and httpx2."""

from importlib import import_module
from importlib.util import find_spec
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
    from taktio.http.for_httpx import HttpxClient, HttpxTransport
    from taktio.http.for_httpx2 import Httpx2Client, Httpx2Transport

__all__ = [
    "BodyStream",
    "ConnectError",
    "DecodingError",
    "Event",
    "EventStream",
    "Headers",
    "HttpError",
    "Httpx2Client",
    "Httpx2Transport",
    "HttpxClient",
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

_LIBRARIES = {
    "HttpxClient": "httpx",
    "HttpxTransport": "httpx",
    "Httpx2Client": "httpx2",
    "Httpx2Transport": "httpx2",
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.
    # `import *` asks for every name, so it is not told of those whose library is missing.
    __all__ = [name for name in __all__ if name not in _LIBRARIES or find_spec(_LIBRARIES[name])]

    def __getattr__(name: str) -> Any:
        library = _LIBRARIES.get(name)
        if library is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"taktio.http.for_{library}"), name)
        except ModuleNotFoundError as error:
            error.add_note(f"{name} needs {library}: pip install {library}")
            raise
