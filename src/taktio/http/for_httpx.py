"""The transport, in httpx's own classes."""

import httpx

from taktio.http.transport import QuickRead, ResponseBody, Transport


class _HttpxBody(ResponseBody, httpx.AsyncByteStream):
    library = httpx


class _HttpxResponse(QuickRead, httpx.Response):
    pass


class HttpxTransport(Transport, httpx.AsyncBaseTransport):
    """Runs a client's I/O on taktio: `httpx.AsyncClient(transport=HttpxTransport())`."""

    library = httpx
    body_class = _HttpxBody
    response_class = _HttpxResponse
