"""Exceptions in a journal: taking them apart, and building them again without calling their classes.

An error is recorded whatever it holds, so what it holds is kept as far as that is possible and safe. Of an
HTTP request that is its method and its address: never its headers, query or body, where keys are.
Libraries quote the whole URL in an error's message, so the query and the password are cut from there too.
"""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache, reduce
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from taktio._guard import related, secrets_among
from taktio.durable import tags
from taktio.durable.classes import stored_name, with_attributes
from taktio.durable.describe import attributes, is_text_like, lineage_of

_BODY_BYTES_MAX = 1 << 20
_ADDRESS = re.compile(r" at 0x\w+")
_HTTPX = "httpx", "httpx2"
_HTTP_CLIENTS = frozenset({*_HTTPX, "requests", "urllib3", "aiohttp"})
_VALIDATION, _URLLIB = ("pydantic_core", "ValidationError"), ("urllib", "HTTPError")
# What built-in errors keep outside both `args` and `__dict__`.
_WITH_SLOTS, _SLOTS = (
    (ImportError, AttributeError, NameError, OSError),
    ("name", "path", "filename", "filename2"),
)


def message_of(error: BaseException) -> str:
    try:
        return str(_without(str(error), _private_parts(error)))
    except Exception:
        return type(error).__name__


def error_parts(error: Any) -> tuple[Iterable[Any], dict[str, Any]]:
    """Its arguments and its attributes."""
    kept, lineage = attributes(error), lineage_of(type(error))
    if _VALIDATION in lineage:
        is_hidden = "input_value=" not in message_of(error)
        return (error.title, error.errors(include_url=False, include_input=not is_hidden), is_hidden), kept
    if _URLLIB in lineage:  # To read its body could block.
        return (_address(error.filename), error.code, error.msg, _headers(error.headers)), {}
    if isinstance(error, BaseExceptionGroup):
        return (error.message, list(error.exceptions)), kept
    if isinstance(error, _WITH_SLOTS):
        kept |= {name: value for name in _SLOTS if (value := getattr(error, name, None)) is not None}
    if ("taktio", "StatusError") in lineage and any(map(is_secret, error.response.headers)):
        response = error.response
        kept["response"] = type(response)(response.status, dict(_headers(response.headers)), response.body)
    for name, value in kept.items():
        if name.endswith("headers") and type(value) is dict:
            kept[name] = dict(_headers(value))
    private = _private_parts(error)
    return _without(error.args, private), {name: _without(value, private) for name, value in kept.items()}


def _private_parts(error: BaseException) -> set[str]:
    """The query and the login in the URL of each failed request that led to it."""
    found = set()
    for each in related(error, causes=True):
        if not _HTTP_CLIENTS.isdisjoint(package for package, _ in lineage_of(type(each))):
            held = vars(each)
            request = held.get("_request") or held.get("request") or held.get("request_info")
            with suppress(ValueError):
                url = urlsplit(str(getattr(request, "url", None) or held.get("url") or ""))
                found |= {f"?{url.query}", f"{url.netloc.rpartition('@')[0]}@"}
    return found - {"?", "@"}


def _without(value: Any, parts: set[str]) -> Any:
    if not parts:
        return value
    if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
        return tuple.__new__(type(value), [_without(item, parts) for item in value])
    if type(value) is str or is_text_like(value.__class__):
        text = str(value)
        for part in sorted(parts, key=len, reverse=True):  # One may begin another.
            text = text.replace(part, "")
        return value if text == str(value) else type(value)(text)
    return value


def links_of(error: BaseException) -> tuple[BaseException | None, BaseException | None]:
    """Its cause, and the error that was being handled, unless it hid that with `from None`."""
    is_hidden = error.__suppress_context__ and error.__context__ is not error.__cause__
    return error.__cause__, None if is_hidden else error.__context__


def lend_tracebacks(original: BaseException | None, copy: BaseException | None) -> None:
    while original is not None and copy is not None:
        copy.__traceback__ = original.__traceback__
        if isinstance(original, BaseExceptionGroup) and isinstance(copy, BaseExceptionGroup):
            for pair in zip(original.exceptions, copy.exceptions, strict=False):
                lend_tracebacks(*pair)
        original, copy = original.__cause__ or original.__context__, copy.__cause__ or copy.__context__


def build_error(cls: Any, absent: list[str], args: list[Any], kept: dict[str, Any], message: str) -> Any:
    """An error of `cls` that says `message`, or None if that class will not make one.

    Subclasses stand in for the `absent` ones, most derived first, since `Retry` knows errors by name.
    """
    if not absent:
        with suppress(Exception):
            error = _filled(cls, args, kept)
            if _ADDRESS.sub("", str(error)) == _ADDRESS.sub("", message) or _VALIDATION in lineage_of(cls):
                return error
    # It words itself from something that could not be kept.
    for arguments in (args, [message]):
        with suppress(Exception):
            kind = reduce(_look_alike, reversed(absent or [stored_name(cls)]), cls)
            return _filled(kind, arguments, kept | {"_recorded_message": message})
    with suppress(Exception):
        return _filled(cls, args, kept)
    return None


def _filled(cls: type, args: list[Any], kept: dict[str, Any]) -> Any:
    error = _made(cls, args)
    for name, value in kept.items():
        with suppress(AttributeError, TypeError):
            object.__setattr__(error, name, value)
    return error


@lru_cache(maxsize=256)
def _look_alike(base: Any, name: str) -> Any:
    """A subclass that goes by `name`, and gives the message that was recorded."""
    module, _, path = name.rpartition(":")
    members = {"__module__": module or base.__module__, "__qualname__": path, "__str__": _recorded_message}
    return type(path.rpartition(".")[2], (base,), members | {"__is_stand_in__": True})


def _recorded_message(error: Any) -> str:
    return vars(error).get("_recorded_message") or ", ".join(map(str, error.args))


def _made(cls: Any, args: list[Any]) -> Any:
    lineage = lineage_of(cls)
    if _VALIDATION in lineage:
        title, problems, is_hidden = args
        return cls.from_exception_data(
            title, [_problem(cls, each) for each in problems], hide_input=is_hidden
        )
    if _URLLIB in lineage:
        from email.message import Message

        error, headers = OSError.__new__(cls), Message()
        for name, value in args[3]:
            headers[name] = value
        sys.modules["urllib.error"].HTTPError.__init__(error, *args[:3], headers, io.BytesIO())
        return error
    base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    try:
        error = base.__new__(cls, *args)
    except TypeError:  # An extension's class, which lays out its objects itself.
        error = cls.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def _problem(cls: Any, problem: dict[str, Any]) -> dict[str, Any]:
    """One of a validation's, under pydantic's own type if that gives the same words."""
    problem = {"input": None} | problem
    with suppress(KeyError, TypeError, ValueError):
        if cls.from_exception_data("", [problem]).errors()[0]["msg"] == problem["msg"]:
            return problem
    custom = sys.modules["pydantic_core"].PydanticCustomError
    return problem | {"type": custom(problem["type"], problem["msg"], problem.get("ctx"))}


def is_secret(name: object) -> bool:
    return isinstance(name, str) and bool(secrets_among({name.replace("-", "_"): ""}))


def held_parts(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The family and the contents of an object that only an error may hold. None if it is to be left out."""
    cls: Any = type(value)
    lineage = lineage_of(cls)
    if lineage & {*[(name, "Request") for name in _HTTPX], ("requests", "PreparedRequest")}:
        return "request", {"method": value.method, "url": _address(value.url)}
    if lineage & {*[(name, "Response") for name in _HTTPX], ("requests", "Response")}:
        held = vars(value)  # Their properties would read from the network, or raise.
        body, request = held.get("_content") or b"", held.get("_request") or held.get("request")
        return "response", {
            "status_code": value.status_code,
            "headers": dict(_headers(value.headers)),
            "content": body[:_BODY_BYTES_MAX],
            "request": request,
            "reason": held.get("reason"),
            "elapsed": held.get("_elapsed") or held.get("elapsed"),
        }
    if ("aiohttp", "ClientResponse") in lineage:
        headers = dict(_headers(value.headers))
        return "response", {"status": value.status, "reason": value.reason, "headers": headers}
    if isinstance(value, Mapping):
        return "mapping", dict(_headers(value))
    is_plain = cls.__new__ is object.__new__ and cls is not object and not hasattr(cls, "__del__")
    if not is_plain or callable(value) or tags.is_own(cls):
        return None
    return "object", {k: v for k, v in attributes(value).items() if not (k.startswith("_") or is_secret(k))}


HELD_FAMILIES = frozenset({"request", "response", "mapping", "object"})


def build_held(cls: Any, family: str, contents: Any) -> Any:
    """If its class is not loaded, or will not have it, an object with the same attributes."""
    package = "" if cls is None else cls.__module__.partition(".")[0]
    with suppress(Exception):
        if family == "mapping":
            return _AnyCase(contents)
        if family == "request" and package in _HTTPX:
            return sys.modules[package].Request(contents["method"], contents["url"])
        if family == "response" and package in (*_HTTPX, "requests"):
            return _response(sys.modules[package], **contents)
        if cls.__new__ is object.__new__ and not hasattr(cls, "__del__"):
            value = cls() if package == "requests" and family == "request" else object.__new__(cls)
            return with_attributes(value, contents)
    if family == "response":
        contents["headers"] = _AnyCase(contents["headers"])
    return SimpleNamespace(**contents)


def _response(
    library: Any, status_code: int, headers: Any, content: bytes, request: Any, reason: Any, elapsed: Any
) -> Any:
    if library.__name__ == "requests":
        response = library.Response()
        response.status_code, response.raw, response.reason = status_code, io.BytesIO(content), reason
        response.request, response.url = request, request and request.url
    else:
        response = library.Response(status_code, content=content, request=request)
        response.headers.clear()  # Given at first, they would have the body decompressed again.
    response.headers.update(headers)
    response.elapsed = elapsed or timedelta()
    return response


class _AnyCase(dict[Any, Any]):
    """Another library's headers."""

    def __missing__(self, name: Any) -> Any:
        for key, value in self.items():
            if str(key).lower() == str(name).lower():
                return value
        raise KeyError(name)

    get = Mapping.get  # type: ignore[assignment]  # A dict's own does not ask `__missing__`.


def _headers(headers: Any) -> list[tuple[Any, Any]]:
    """A count of tokens that remain is no secret, whatever its name."""
    pairs = [] if headers is None else headers.items()
    return [(str(name), value) for name, value in pairs if not is_secret(name) or str(value).isdigit()]


def _address(url: object) -> str:
    parts = urlsplit(str(url))
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
