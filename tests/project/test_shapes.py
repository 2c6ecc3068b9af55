from typing import Annotated, Any, ClassVar, Literal

import pytest
from msgspec import Meta, Struct, field

from taktio._project import WorkflowError, convert, parse_document


class Step(Struct, forbid_unknown_fields=True):
    refused: ClassVar = {"old": "Rename it."}
    name: str
    edit: bool = False
    limit: Annotated[int, Meta(ge=1)] | Literal["infinite"] = 1
    tags: str | list[str] = ""
    given: Any = field(name="with", default=None)


class File(Struct, forbid_unknown_fields=True):
    steps: list[Step] = []
    groups: dict[str, dict[str, int]] = {}


def read(text):
    return convert(parse_document(text.encode(), "f"), File)


def test_the_type_says_what_a_scalar_is():
    file = read(
        "steps: [{name: no, edit: no, limit: '3', tags: [4.10], with: [4.10]}, "
        "{name: a, limit: infinite, edit: }]"
    )
    assert file.steps == [Step("no", False, 3, ["4.10"], [4.1]), Step("a", limit="infinite")]


def test_an_unknown_key_is_refused_unless_it_is_the_user_s():
    read("steps:\n- name: a\n  x-mine: 1\nx-mine: 1")
    with pytest.raises(WorkflowError, match=r"f:3: .*edti: there is no such field\. Did you mean 'edit'"):
        read("steps:\n- name: a\n  edti: 1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "steps:\n- name: a\n- edit: no",
            "f:3: steps[1].name: this field is required. Add `name: ...`.",
        ),
        (
            "steps:\n- name: a\n  limit: 0",
            "f:3: steps[0].limit: expected a whole number >= 1, found '0'. Write",
        ),
        ("steps:\n- name: a\n  limit: infinit", "f:3: steps[0].limit: it cannot be 'infinit'. Did you mean"),
        ("steps:\n- name: {a: b}", "f:2: steps[0].name: expected text, found a mapping. Write one value"),
        ("steps:\n- name: a\n  tags:\n  - b\n  - [c]", "f:5: steps[0].tags[1]: expected text, found a list"),
        ("steps:\n- old: 1", "f:2: `old` is not supported here. Rename it."),
        ("steps: a", "f:1: steps: expected a list, found 'a'. Start each item"),
        ("\nstep: a", "f:2: step: there is no such field. Did you mean 'steps'?"),
        ("groups:\n a: {x: 1}\n b:\n  x: 1\n  y: z\n c: {x: z}", "f:5: groups.b.y: expected a whole number"),
        ("[]", "f:1: expected a mapping, found a list"),
    ],
)
def test_an_error_has_the_line_the_field_and_a_fix(text, message):
    with pytest.raises(WorkflowError) as raised:
        read(text)
    assert str(raised.value).startswith(message)
