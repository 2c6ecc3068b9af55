"""`as_step`: a function whose every call is a step, whoever makes it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, overload

from taktio.core.lowlevel import Stepper, called, running, unsuspended
from taktio.durable.describe import name_of
from taktio.durable.operations import SCOPE, STEP_OF, Step

F = TypeVar("F", bound=Callable[..., Any])

# What frameworks hand to a tool beside the model's arguments. It holds clocks and random ids.
_FRAMEWORK_STATE = re.compile(
    r"(pydantic_ai|agents|langgraph|langchain\w*|mcp|fastmcp|llama_index|google\.adk)\b.*"
    r"(Context|ContextWrapper|Runtime|CallbackManager\w*)"
)
_FRAMEWORK_ANNOTATION = re.compile(r"\b(RunnableConfig|Injected(State|Store|ToolCallId)|Deps)\b|run\(deps=\)")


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
    passes to a tool does not count as an argument.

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

    def make(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step[Any]:
        made: Step[Any] = Step(partial(function, **kwargs) if kwargs else function, args, idempotent, name)
        named = dict(zip(names, args, strict=False)) | kwargs
        named = {key: value for key, value in named.items() if key not in given and _is_data(value)}
        made.identity = [named, list(filter(_is_data, args[len(names) :]))]
        return made

    return make


def _is_data(value: Any) -> bool:
    cls = type(value)
    return cls.__module__ == "builtins" or not _FRAMEWORK_STATE.fullmatch(f"{cls.__module__}.{cls.__name__}")
