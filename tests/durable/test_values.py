"""Other libraries' values and errors come back as they were."""

import dataclasses
import ipaddress
import re
import ssl
import sys
from collections import defaultdict
from email.message import Message
from fractions import Fraction
from typing import Generic, TypeVar
from urllib.error import HTTPError, URLError
from uuid import UUID, uuid4

import httpx
import msgspec
import pydantic
import pytest

from taktio import Exec
from taktio._guard import is_transient, wait_asked_by
from taktio.durable import Approval, Unrecordable, step
from taktio.durable.codec import Codec
from taktio.durable.describe import digest
from tests.durable.support import park
from tests.durable.test_codec import again

T = TypeVar("T")


class Site(pydantic.BaseModel):
    url: pydantic.HttpUrl
    database: pydantic.PostgresDsn
    address: pydantic.IPvAnyAddress
    network: ipaddress.IPv6Network
    interface: ipaddress.IPv4Interface
    size: pydantic.ByteSize
    pattern: re.Pattern


class Page(pydantic.BaseModel, Generic[T]):
    items: T


class Name(str):
    pass


SITE = Site(
    url="https://example.com/a?b",
    database="postgres://one:1,two:2/db",
    address="10.0.0.1",
    network="fd00::/8",
    interface="10.0.0.2/24",
    size="1KiB",
    pattern="a+",
)


@pytest.mark.parametrize(
    "value",
    [
        SITE,
        Page[Site](items=SITE),
        Page[list[Page[int | None]]](items=[{"items": 1}]),
        pydantic.RootModel[list[int]]([1]),
        Fraction(1, 3),
        defaultdict(list, a=[1]),
        Name("x"),
        httpx.URL("https://example.com"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_come_back(value):
    copy = again(value)
    assert (copy, type(copy), repr(copy)) == (value, type(value), repr(value))
    assert digest(copy) == digest(value)


def test_a_url_is_part_of_a_steps_arguments():
    assert digest(SITE) != digest(SITE.model_copy(update={"url": pydantic.HttpUrl("https://example.org")}))


def test_a_secret_is_recorded_only_by_its_variable(monkeypatch):
    secret = pydantic.SecretStr("dummy-0123456789")
    with pytest.raises(Unrecordable, match="environment variable"):
        Codec().encode(secret)
    monkeypatch.setenv("SHOP_TOKEN", "dummy-0123456789")
    assert again(secret) == secret and b"dummy" not in Codec().encode(secret)


def order_class(family, **more):
    if family == "pydantic":
        fields = {name: (object, pydantic.Field(default_factory=make)) for name, make in more.items()}
        return pydantic.create_model("Order", item=(str, ...), level=(int, 1), **fields, __module__=__name__)
    make, field = {
        "dataclass": (dataclasses.make_dataclass, dataclasses.field),
        "struct": (msgspec.defstruct, msgspec.field),
    }[family]
    gained = [(name, object, field(default_factory=factory)) for name, factory in more.items()]
    cls = make("Order", [("item", str), ("level", int, 1), *gained])
    cls.__module__ = __name__
    return cls


@pytest.mark.parametrize("family", ["pydantic", "dataclass", "struct"])
def test_a_class_may_gain_a_field_while_a_run_is_parked(store, monkeypatch, family):
    module, calls = sys.modules[__name__], []

    async def program(given):
        order = await step(lambda: module.Order(item="lamp"))
        await step(calls.append, [order, {"other": module.Order(item="desk", level=2)}])
        await Approval("Ship?")
        return order

    monkeypatch.setattr(module, "Order", order_class(family), raising=False)
    park(store.run("r", program, module.Order(item="given")))
    store.approve("r")
    module.Order = order_class(family, tags=list)
    assert Exec(store.run("r", program, module.Order(item="given"))) == module.Order(item="lamp", tags=[])
    assert len(calls) == 1
    assert digest(module.Order(item="lamp", tags=["x"])) != digest(module.Order(item="lamp"))


@pytest.mark.parametrize("family", ["pydantic", "dataclass"])
def test_so_may_one_whose_default_is_new_each_time(store, monkeypatch, family):
    module = sys.modules[__name__]

    async def program():
        order = await step(lambda: module.Order(item="lamp"))
        await step(bool, [order, Box(item=[order])])
        await Approval("Ship?")
        return order

    monkeypatch.setattr(module, "Order", order_class(family), raising=False)
    park(store.run("r", program))
    store.approve("r")
    module.Order = order_class(family, id=uuid4)
    assert isinstance(Exec(store.run("r", program)).id, UUID)
    assert digest(again(module.Order(item="lamp"))) != digest(again(module.Order(item="lamp")))


class Box(pydantic.BaseModel):
    item: object


class Checked(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0)
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def refuse(cls, name):
        raise ValueError("no {such} name")


def raised(function, *args, **options):
    with pytest.raises(Exception) as caught:
        function(*args, **options)
    return caught.value


@pytest.mark.parametrize(
    "error",
    [
        URLError(ConnectionRefusedError(111, "Connection refused")),
        URLError("no host", "a file"),
        ssl.SSLCertVerificationError(1, "it is self-signed"),
        ModuleNotFoundError("none", name="absent"),
        raised(Checked, count=0, name="x"),
        raised(Checked.model_validate_json, "[]"),
        raised(msgspec.json.decode, b"1", type=str),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_keep_their_class_and_their_words(error):
    copy = again(error)
    assert (type(copy), str(copy).split("[type")[0]) == (type(error), str(error).split("[type")[0])
    for name in ("reason", "name", "errno", "filename"):
        assert repr(getattr(copy, name, None)) == repr(getattr(error, name, None))
    if isinstance(error, pydantic.ValidationError):
        assert repr(copy.errors(include_url=False)) == repr(error.errors(include_url=False))


def test_urllibs_status_keeps_its_headers():
    headers = Message()
    headers["Retry-After"] = "7"
    copy = again(HTTPError("http://127.0.0.1/a?key=dummy", 503, "Busy", headers, None))
    assert (type(copy), copy.code, str(copy)) == (HTTPError, 503, "HTTP Error 503: Busy")
    assert is_transient(copy) and wait_asked_by(copy) == 7


@pytest.mark.slow
@pytest.mark.parametrize("package", ["openai", "anthropic"])
def test_an_sdks_error_keeps_its_response_and_not_its_key(package, monkeypatch):
    import httpx2

    sdk = __import__(package)
    request = httpx2.Request("POST", "http://u:dummy@127.0.0.1/v1?key=dummy", headers={"x-api-key": "dummy"})
    headers = {"retry-after": "3", "set-cookie": "dummy", "x-ratelimit-remaining-tokens": "0"}
    response = httpx2.Response(429, headers=headers, json={"error": "slow"}, request=request)
    data = Codec().encode(sdk.RateLimitError("slow down", response=response, body={"code": "rate_limit"}))
    copy = Codec().decode(data)
    assert type(copy) is sdk.RateLimitError and type(copy.response) is httpx2.Response
    assert (copy.response.json(), copy.request.method) == ({"error": "slow"}, "POST")
    assert copy.response.headers["x-ratelimit-remaining-tokens"] == "0" and b"dummy" not in data
    for name in [name for name in sys.modules if name.partition(".")[0] in (package, "httpx2")]:
        monkeypatch.delitem(sys.modules, name)
    for error in copy, Codec().decode(data):  # As where only the step imports the SDK.
        assert (type(error).__name__, str(error)) == ("RateLimitError", "slow down")
        assert is_transient(error) and wait_asked_by(error) == 3


class Bank:
    def __init__(self):
        self.name, self.api_key, self.headers = "bank", "dummy", {"Authorization": "dummy", "Accept": "*"}


class Refused(Exception):
    def __init__(self, *, bank):
        self.bank, self.stream = bank, sys.stdin.__iter__

    def __str__(self):
        return f"{self.bank.name} said no to {self.stream.__name__}"


def test_an_error_keeps_its_class_whatever_it_holds():
    data = Codec().encode(Refused(bank=Bank()))
    copy = Codec().decode(data)
    assert isinstance(copy, Refused) and str(copy) == "bank said no to __iter__"
    assert (type(copy.bank), copy.bank.headers) == (Bank, {"Accept": "*"}) and b"dummy" not in data


def test_errors_that_point_at_each_other_are_written_once():
    error = first = ValueError("first")
    for _ in range(60):
        error, cause = RuntimeError("next"), error
        error.__cause__ = error.__context__ = error.reason = cause
    first.last = error
    copy = again(error)
    assert copy.__cause__ is copy.reason is copy.__context__ and len(Codec().encode(error)) < 20_000


def test_a_cause_is_the_same_live_and_replayed(store):
    seen = []

    def fail():
        try:
            try:
                raise KeyError("hidden")
            except KeyError:
                raise ConnectionResetError(104, "reset") from None
        except OSError as error:
            raise LookupError("outer") from error

    async def program():
        try:
            await step(fail)
        except LookupError as error:
            seen.append(error.__cause__)
        await Approval("Go on?")

    park(store.run("r", program))
    park(store.run("r", program))
    assert [(repr(cause), cause.__context__) for cause in seen] == [
        ("ConnectionResetError(104, 'reset')", None)
    ] * 2
    assert seen[0].__traceback__ is not None
