"""Placeholders in instructions and other facets.

A template is read once, from left to right, and what is put in is never read again. So a task or a reply
keeps its braces, and nothing in it is expanded.
"""

import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from .conditions import ConditionError, parse_ref
from .evaluation import State, read

_PLACEHOLDER = re.compile(r"\{([a-z_]+)(?::([^{}\n]+))?\}")
EXCERPT_CHARS = 2_000


class Values(Struct, frozen=True, kw_only=True):
    """What fills placeholders. One whose value is None stays as written."""

    task: str
    user_inputs: tuple[str, ...] = ()
    previous_response: str | None = ""  # None when the step has `pass_previous_response: false`
    previous_response_path: str | None = None  # the full copy; without one, nothing is cut
    iteration: int = 1
    max_steps: int | None = None
    step_iteration: int = 1
    report_dir: str | None = None
    reports: Mapping[str, str] = {}  # the text of those that exist, among `placed(template, "report")`
    vars: Mapping[str, str] = {}
    state: State = State()
    review_scope: str | None = None
    cycle_count: int | None = None


def placed(template: str, name: str) -> list[str]:
    """The argument of each `{name:argument}` in a template, and "" for each `{name}`."""
    return [argument.strip() for found, argument in _PLACEHOLDER.findall(template) if found == name]


def _excerpt(text: str, full_copy: str | None) -> str:
    if full_copy is None or len(text) <= EXCERPT_CHARS:
        return text
    return f"{text[:EXCERPT_CHARS]}\n\n[Cut short here. Read the whole text in {full_copy} before you go on.]"


def expand(template: str, values: Values) -> str:
    """Raises `ConditionError` for a state value that is missing or is not a scalar."""

    def fill(found: re.Match[str]) -> str:
        value = _plain(found[1], values) if found[2] is None else _named(found[1], found[2].strip(), values)
        return found[0] if value is None else str(value)

    return _PLACEHOLDER.sub(fill, template)


def _plain(name: str, values: Values) -> object:
    match name:
        case "task" | "iteration" | "step_iteration" | "report_dir" | "review_scope" | "cycle_count":
            return getattr(values, name)
        case "user_inputs":
            return "\n".join(values.user_inputs)
        case "max_steps":
            return values.max_steps or "infinite"
        case "previous_response" if values.previous_response is not None:
            return _excerpt(values.previous_response, values.previous_response_path)
    return None


def _named(name: str, argument: str, values: Values) -> str | None:
    match name:
        case "report":
            return values.reports.get(argument, f"(The report {argument} has not been written.)")
        case "var":
            return values.vars.get(argument, "unspecified")
        case "structured" | "context" | "effect":
            value = read(parse_ref(f"{name}.{argument}"), values.state)
            if isinstance(value, list | dict):
                raise ConditionError(f"{{{name}:{argument}}} is a list or an object. Name one value in it.")
            return value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return None
