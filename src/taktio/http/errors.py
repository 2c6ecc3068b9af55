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
    """The TLS handshake failed, as it does when either side does not trust the other's certificate."""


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
    """The body is not the compressed data that it claims to be, or its package is not installed."""


class TooLarge(HttpError):
    """The response's headers, its body, one of its events or its redirects went past a limit."""


class StatusError(HttpError):
    """The server answered, but not with what was asked for. `response` is its whole answer."""

    def __init__(self, message: str, response: Response) -> None:
        super().__init__(message)
        self.response = response

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.response)


def timed_out(phase: Phase, origin: object, seconds: float | None, *, answered: bool = False) -> TimedOut:
    what = {
        "pool": "waiting for a free connection; close streams when done, or raise max_connections",
        "connect": f"connecting to {origin}",
        "write": f"sending to {origin}",
        "read": f"waiting for {origin} to {'send more' if answered else 'answer'}",
    }[phase]
    return TimedOut(f"timed out after {seconds or 0:g} s {what}", phase)
