import enum
import json
import os
import subprocess
import sys
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taktio import ops
from taktio.agents import Reply, ToolCall
from taktio.durable import Unrecordable
from taktio.durable.codec import Codec
from taktio.durable.describe import digest
from taktio.http import Headers


def again(value):
    return Codec().decode(Codec().encode(value))


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.dates(),
    st.datetimes(),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
)
values = st.recursive(
    atoms,
    lambda inner: st.one_of(st.lists(inner), st.tuples(inner, inner), st.dictionaries(atoms, inner)),
    max_leaves=8,
)


@given(values)
def test_plain_data_comes_back_the_same_and_digests_the_same(value):
    assert repr(again(value)) == repr(value)
    assert digest((again(value),)) == digest((value,))


class Colour(enum.IntEnum):
    RED = 1


class Point(NamedTuple):
    x: int
    y: tuple


@dataclass(frozen=True, slots=True)
class Box:
    colour: Colour
    size: int = field(init=False, default=3)


@pytest.mark.parametrize(
    "value",
    [
        {1},
        frozenset("a"),
        2**70,
        1j,
        range(3),
        bytearray(b"x"),
        deque([1], 4),
        OrderedDict(a=1),
        Counter("aab"),
        Path("a/b"),
        datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York")),
        Point(1, (2,)),
        Box(Colour.RED),
        Reply("text", output=Box(Colour.RED), tool_calls=(ToolCall("1", "look"),)),
        ops.RunResult(0, b"out", b""),
        os.stat("."),
    ],
    ids=lambda value: type(value).__name__,
)
def test_types_come_back(value):
    assert again(value) == value and repr(again(value)) == repr(value)


def test_pydantic_models_and_local_classes_come_back():
    import pydantic

    class Model(pydantic.BaseModel):
        point: Point
        name: str = "default"

    assert again(Model(point=Point(1, ()))) == Model(point=Point(1, ()))


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(2, "No such file", "a"),
        OSError(18, "Cross-device", "a", None, "b"),
        KeyError("k"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(2, ["x"], b"out"),
        ExceptionGroup("several", [ValueError(1), ExceptionGroup("inner", [KeyError(2)])]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_come_back(error):
    copy = again(error)
    assert (repr(copy), str(copy), vars(copy)) == (repr(error), str(error), vars(error))


def test_an_error_drops_what_cannot_be_kept():
    error = ValueError("with", object())
    error.socket, error.code = object(), 5
    assert (
        again(error).args == ("with", "<object>")
        and again(error).code == 5
        and not hasattr(again(error), "socket")
    )


def test_decoding_imports_nothing(tmp_path, monkeypatch):
    source = "import dataclasses\n@dataclasses.dataclass\nclass Thing: pass\nclass Oops(OSError): pass\n"
    (tmp_path / "plugin_of_a_run.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    import plugin_of_a_run as plugin

    thing, oops = Codec().encode(plugin.Thing()), Codec().encode(plugin.Oops("it broke"))
    del sys.modules[plugin.__name__]
    with pytest.raises(Unrecordable, match=r"plugin_of_a_run:Thing.*import its module"):
        Codec().decode(thing)
    assert isinstance(error := Codec().decode(oops), OSError) and repr(error) == "Oops('it broke')"
    assert repr(Codec(plain=True).decode(thing)) == "Thing()"
    assert plugin.__name__ not in sys.modules


def test_a_name_that_is_no_longer_a_record_is_not_called():
    data = msgspec.msgpack.encode(["builtins:print", "struct", {"end": "called"}])
    with pytest.raises(Unrecordable, match="no such class"):
        Codec().decode(msgspec.msgpack.encode(msgspec.msgpack.Ext(2, data)))


def test_values_past_the_limits_are_refused(monkeypatch):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(Unrecordable, match="holds itself"):
        Codec().encode(cycle)
    assert digest(cycle)
    monkeypatch.setattr("taktio.durable.codec.BYTES_MAX", 1 << 20)
    with pytest.raises(Unrecordable, match="limit of 1 MiB"):
        Codec().encode(bytes(2 << 20))


def test_digests_ignore_order_that_hashing_decides_but_not_content():
    assert digest({"a": 1, "b": {"x", "y"}}) == digest({"b": {"y", "x"}, "a": 1})
    assert (
        len({digest(value) for value in [(1,), (2,), ("1",), ({1: 2},), ({1: 3},), (2**70,), (2**71,)]}) == 7
    )


def test_the_packages_own_classes_are_found_before_anything_has_used_them():
    code = (
        "import sys; from taktio.durable.codec import Codec; assert 'taktio.http' not in sys.modules;"
        f"print(Codec('').decode({Codec('').encode(Headers())!r}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == f"{Headers()}\n".encode()
