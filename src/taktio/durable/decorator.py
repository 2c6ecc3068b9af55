"""`as_step`: a function whose every call is a step, whoever makes it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from copy import copy
from dataclasses import is_dataclass
from functools import lru_cache, partial, wraps
from operator import is_
from typing import Any, TypeVar, overload

from taktio.core.lowlevel import Stepper, called, running, unsuspended
from taktio.durable.classes import with_attributes
from taktio.durable.describe import attributes, fields_of, lineage_of, name_of
from taktio.durable.operations import SCOPE, STEP_OF, Step

F = TypeVar("F", bound=Callable[..., Any])

# What frameworks hand to a tool beside the model's arguments. It holds clocks and random ids.
_FRAMEWORK_STATE = re.compile(
    r"(pydantic_ai|agents|langgraph|langchain\w*|mcp|fastmcp|llama_index|google\.adk)\b.*"
    r"(Context|ContextWrapper|Runtime|CallbackManager\w*)"
)
_FRAMEWORK_ANNOTATION = re.compile(r"\b(RunnableConfig|Injected(State|Store|ToolCallId)|Deps)\b|run\(deps=\)")
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MESSAGE_DEPTH = 8


@overload
def as_step(function: F, /, *, idempotent: bool = ..., name: str | None = ...) -> F: ...
@overload
def as_step(*, idempotent: bool = ..., name: str | None = ...) -> Callable[[F], F]: ...
def as_step(
    function: Callable[..., Any] | None = None, /, *, idempotent: bool = False, name: str | None = None
) -> Any:
    """Make each call of a function a step. It keeps its signature and docstring, so any agent can use it.

    Outside a durable run it is a plain call. Inside a step it is recorded from whichever task or thread
    calls it, and a rerun finds its outcome by its name, arguments and count. The context that a framework
    passes to a tool does not count as an argument, nor does one that is at its default, nor the ids and
    times in a framework's messages.

    Args:
        function: A plain or async function.
        idempotent: Whether it runs again if a crash cuts it short. If not, its outcome is unknown.
        name: Stands for the function's own name in the history.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a step's name is text, not {type(name).__name__}")
    if function is None:
        return partial(as_step, idempotent=idempotent, name=name)
    if not callable(function):
        raise TypeError(f"as_step needs a function, got {type(function).__name__}; put it next to the def")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"a step has one result, but {name_of(function)} yields; return a list")
    make = _maker(function, idempotent, name)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if SCOPE.get() is None and not isinstance(running(), Stepper):
            return await function(*args, **kwargs)
        return await make(args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (scope := SCOPE.get()) is not None:
            made = make(args, kwargs)
            return unsuspended(scope.perform(made, lambda _: called(made.function, *args), blocking=True))
        if isinstance(running(), Stepper):
            raise TypeError(
                f"a run's program cannot wait inside the plain function {name_of(function)}; "
                f"write `await durable.step({name_of(function)}, ...)`, or call it inside a step"
            )
        return function(*args, **kwargs)

    wrapper = wraps(function)(call_async if _is_async(function) else call)
    setattr(wrapper, STEP_OF, (wrapper, make))
    return wrapper


def _is_async(function: Callable[..., Any]) -> bool:
    """Also of a callable object, and of an async function under a plain decorator."""
    return any(
        map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__))
    )


def _maker(function: Callable[..., Any], idempotent: bool, name: str | None) -> Callable[..., Step[Any]]:
    """Makes steps whose arguments are named, so that a call is the same by position or by keyword."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have none.
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    given = {p.name for p in parameters if _FRAMEWORK_ANNOTATION.search(str(p.annotation))}
    # A framework passes every default, so without this a tool could gain no parameter while a run is open.
    defaults = {p.name: _default_of(p) for p in parameters if p.default is not p.empty}

    def counts(name: str, value: Any) -> bool:
        is_default = name in defaults and _equals(value, defaults[name])
        return not is_default and name not in given and _is_data(value)

    def make(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step[Any]:
        made: Step[Any] = Step(partial(function, **kwargs) if kwargs else function, args, idempotent, name)
        named = dict(zip(names, args, strict=False)) | kwargs
        if given:
            made.injected = [value for key, value in named.items() if key in given]
        named = {key: value for key, value in named.items() if counts(key, value)}
        made.identity = _steady([named, list(filter(_is_data, args[len(names) :]))], _MESSAGE_DEPTH)
        return made

    return make


def _default_of(parameter: inspect.Parameter) -> Any:
    """Frameworks take pydantic's `Field(default)` for that default."""
    default = parameter.default
    return default.default if type(default).__name__ == "FieldInfo" else default


def _equals(value: Any, default: Any) -> bool:
    """An array's `==` gives no bool, and a list that holds one raises."""
    try:
        return type(value) is type(default) and (value == default) is True
    except (TypeError, ValueError):
        return False


def _steady(value: Any, depth: int) -> Any:
    """Without what frameworks make up for the messages that it holds. It is copied only if it holds any."""
    cls: Any = type(value)
    if cls is dict or cls is list or cls is tuple:
        items = value.values() if cls is dict else value
        if not depth or _SCALARS.issuperset(map(type, items)):
            return value
        steady = [_steady(item, depth - 1) for item in items]
        if all(map(is_, steady, items)):
            return value
        return dict(zip(value, steady, strict=True)) if cls is dict else cls(steady)
    if not depth or (made_up := _made_up_in(cls)) is None:
        return value
    fields = attributes(value)
    changes = {
        name: new
        for name, old in fields.items()
        if (new := None if name in made_up else _steady(old, depth - 1)) is not old
    }
    return with_attributes(copy(value), changes) if changes else value


@lru_cache(maxsize=1024)
def _made_up_in(cls: Any) -> set[str] | None:
    """A record's fields that are new on each start, or that a deploy may reword. None for other classes."""
    if not (is_dataclass(cls) or hasattr(cls, "__pydantic_fields_set__")):
        return None
    lineage = lineage_of(cls)
    if ("langchain_core", "BaseMessage") in lineage:
        return {"id", "content"} if ("langchain_core", "SystemMessage") in lineage else {"id"}
    if cls.__module__ == "pydantic_ai.messages":
        names = {name for name, _, _ in fields_of(cls)}
        is_system = ("pydantic_ai", "SystemPromptPart") in lineage
        return names - {"parts"} if "parts" in names or is_system else {"timestamp"}
    return set()


def _is_data(value: Any) -> bool:
    cls = type(value)
    return cls.__module__ == "builtins" or not _FRAMEWORK_STATE.fullmatch(f"{cls.__module__}.{cls.__name__}")
