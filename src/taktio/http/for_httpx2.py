"""The transport, in httpx2's own classes."""

import httpx2

from taktio.http.transport import QuickRead, ResponseBody, Transport


class _Httpx2Body(ResponseBody, httpx2.AsyncByteStream):
    library = httpx2


class _Httpx2Response(QuickRead, httpx2.Response):
    pass


class Httpx2Transport(Transport, httpx2.AsyncBaseTransport):
    """Runs a client's I/O on taktio: `httpx2.AsyncClient(transport=Httpx2Transport())`."""

    library = httpx2
    body_class = _Httpx2Body
    response_class = _Httpx2Response
