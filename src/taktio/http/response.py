"""A response as plain data, which msgspec can store and load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, overload

import msgspec

from taktio.http.errors import StatusError

T = TypeVar("T")


class Headers(msgspec.Struct, frozen=True, gc=False):
    """A read-only mapping that ignores case. A repeated header's values are joined with commas.

    `block` is the header lines as they came. Most are never looked at, so they are parsed on demand.
    """

    block: bytes = b""

    def raw(self) -> list[tuple[bytes, bytes]]:
        """Every line in order, with its name as it was spelt."""
        fields = [line.partition(b":") for line in self.block.splitlines()]
        return [(name, value.strip()) for name, colon, value in fields if colon]

    def get_all(self, name: str) -> list[str]:
        """Each value of a header that may be repeated, such as Set-Cookie."""
        key = name.lower().encode()
        return [value.decode("latin-1") for each, value in self.raw() if each.lower() == key]

    @overload
    def get(self, name: str) -> str | None: ...
    @overload
    def get(self, name: str, default: T) -> str | T: ...
    def get(self, name: str, default: Any = None) -> Any:
        values = self.get_all(name)
        return ", ".join(values) if values else default

    def keys(self) -> list[str]:
        return list({name.lower().decode("latin-1"): None for name, _ in self.raw()})

    def values(self) -> list[str]:
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, str]]:
        return [(name, self[name]) for name in self]

    def __getitem__(self, name: str) -> str:
        value = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __contains__(self, name: str) -> bool:
        return bool(self.get_all(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __repr__(self) -> str:
        return f"<Headers {', '.join(self)}>"  # Values may be cookies or tokens.


Mapping.register(Headers)


def headers_of(head: bytes) -> Headers:
    return Headers(head.partition(b"\n")[2])


class Response(msgspec.Struct):
    """A whole response, with its body decompressed. A handler may build one with a dict for `headers`."""

    status: int
    headers: Headers = Headers()
    body: bytes = b""

    def __post_init__(self) -> None:
        if type(self.headers) is not Headers:
            lines = [f"{name}: {value}\r\n" for name, value in self.headers.items()]
            self.headers = Headers("".join(lines).encode("latin-1"))

    @property
    def text(self) -> str:
        """The body as UTF-8."""
        return self.body.decode("utf-8-sig", "replace")

    @overload
    def json(self) -> Any: ...
    @overload
    def json(self, *, type: type[T]) -> T: ...
    def json(self, *, type: Any = Any) -> Any:
        """The body as JSON, checked against `type`. Raises `msgspec.DecodeError`, a `ValueError`."""
        return msgspec.json.decode(self.body.removeprefix(b"\xef\xbb\xbf"), type=type)

    def raise_for_status(self) -> Response:
        """This response if its status is 2xx. Otherwise raises `StatusError`."""
        if not 200 <= self.status < 300:
            raise StatusError(f"expected a 2xx status, got {self.status}; see the error's .response", self)
        return self

    def __repr__(self) -> str:
        return f"<Response {self.status}, {len(self.body)} bytes>"


class Event(msgspec.Struct, frozen=True, gc=False):
    """`event` is "message" unless the server named it. `id` is the last that the stream has set, or ""."""

    event: str
    data: str
    id: str = ""
