"""What can go wrong. A message names the host and port at most: the rest of a request may hold keys."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from taktio.http.response import Response

Phase = Literal["pool", "connect", "write", "read"]


class HttpError(Exception):
    """The base of every error in `taktio.http`."""


class InvalidRequest(HttpError, ValueError):
    """The method, URL, a header or the body's length is not one that HTTP allows."""


class UnsupportedScheme(InvalidRequest):
    """The URL is neither http nor https."""


class ConnectError(HttpError, ConnectionError):
    """No connection was made, so the server has not seen the request."""


class TlsError(ConnectError):
    """The TLS handshake failed, as it does for a certificate that cannot be trusted."""


class ProxyError(ConnectError):
    """The proxy refused to open a tunnel, or is of a kind that is not served."""


class NetworkError(HttpError, ConnectionError):
    """The connection broke. The server may have acted on the request."""


class TimedOut(HttpError, TimeoutError):
    """A time limit passed during `phase`. In "pool" and "connect", the server has not seen the request."""

    def __init__(self, message: str, phase: Phase = "read") -> None:
        super().__init__(message)
        self.phase = phase


class ProtocolError(HttpError):
    """The response is not HTTP/1.1."""


class Truncated(ProtocolError):
    """The response, or an event in it, ended early."""


class DecodingError(ProtocolError):
    """The body is not the gzip or deflate data that it claims to be."""


class TooLarge(HttpError):
    """The response's headers, its body or one of its events went past a limit."""


class StatusError(HttpError):
    """The server answered, but not with what was asked for. `response` is its whole answer."""

    def __init__(self, message: str, response: Response) -> None:
        super().__init__(message)
        self.response = response

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.response)
