"""The transport, in httpx's own classes."""

import httpx

from taktio.http.transport import QuickRead, ResponseBody, Transport


class _Body(ResponseBody, httpx.AsyncByteStream):
    library = httpx


class _Response(QuickRead, httpx.Response):
    pass


class HttpxTransport(Transport, httpx.AsyncBaseTransport):
    """Runs a client's I/O on taktio: `httpx.AsyncClient(transport=HttpxTransport())`."""

    library = httpx
    body_class = _Body
    response_class = _Response
