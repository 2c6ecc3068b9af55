"""The transport, in httpx's own classes."""

import httpx

from taktio.http.transport import ResponseBody, Transport


class _Body(ResponseBody, httpx.AsyncByteStream):
    library = httpx


class HttpxTransport(Transport, httpx.AsyncBaseTransport):
    """Runs a client's I/O on taktio: `httpx.AsyncClient(transport=HttpxTransport())`."""

    library = httpx
    body_class = _Body
