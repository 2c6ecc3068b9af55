"""Tools: what a model is told of one, and a call to one as an operation."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_type_hints, overload

import msgspec
from msgspec.structs import replace

from taktio import Op, ops
from taktio import timeout as time_limit
from taktio._guard import Halt, halt_in, redact, scrub
from taktio.agents import schema as schemas
from taktio.agents.messages import Media, ToolCall, ToolResult
from taktio.core.lowlevel import Bound, Handlers

T = TypeVar("T")

RESULT_CHARACTERS_MAX = 100_000
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What both OpenAI and Anthropic accept.
_FROM_THE_RUN = "given by run(deps=)"

Deps = Annotated[T, _FROM_THE_RUN]
"""Marks a tool's parameter, as `db: Deps[Database]`, to be given the run's `deps`. No model sees it."""


class Caller(NamedTuple):
    """What an agent's run passes down to its tools, and so to the agents that they run."""

    deps: Any = None
    handlers: Handlers | None = None
    is_in_tool: bool = False  # Not so in a handler, whose own agents must not come back to it.


CALLER: ContextVar[Caller] = ContextVar("taktio.agents.caller", default=Caller())  # noqa: B039 (immutable)


class ToolError(Exception):
    """Raise this in a tool to tell the model just this message."""


class ApprovalNeeded(Halt):
    """A tool needs a person's approval, and there is neither a durable run to park nor a handler to ask."""


class Tool(ABC):
    """Something that a model may call. Subclass it, and write `run`, for one that is not a function.

    Args:
        name: 1 to 64 letters, digits, underscores and hyphens.
        description: What the model is told of it.
        parameters: The JSON Schema of its arguments.
        idempotent: Whether a second call does no harm.
        timeout: The seconds that a call may take, or None.
        approval: Whether a person must approve each call.
    """

    ordered = False  # Whether a turn that calls it has its calls made one by one, in the model's order.
    is_recorded = False  # Whether a durable run records each of its effects, and so may start it again.
    _needs_deps = False
    _depends_on_machine = False  # A run must replay on a machine where it is not offered.

    def __init__(
        self,
        name: str,
        description: str,
        parameters: dict[str, Any],
        *,
        idempotent: bool,
        timeout: float | None,
        approval: bool = False,
    ) -> None:
        if not _NAME.fullmatch(name):
            raise ValueError(f"a tool's name is 1 to 64 of A-Z, a-z, 0-9, _ and -, not {name!r}; pass name=")
        self.name = name
        self.description = description
        # Servers refuse a schema that lacks either, even for a tool with no arguments.
        self.parameters = {"type": "object", **parameters, "properties": parameters.get("properties") or {}}
        self.idempotent = idempotent
        self.timeout = timeout
        self.approval = approval

    @abstractmethod
    async def run(self, arguments: str) -> str | ToolResult:
        """Do the work, given the JSON text that the model wrote."""

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


class ToolApproval(Op[Any]):
    """Ask a person whether a call may be made. A true result lets it through.

    A durable run parks on it, as on an `Approval`. Elsewhere, serve it with a handler.

    Args:
        tool: A tool made with `approval=True`.
        call: What the model asked of it.
    """

    journal_kind = "approval"
    id: str | None = None
    timeout: float | None = None

    def __init__(self, tool: Tool, call: ToolCall) -> None:
        self.tool = tool
        self.call = call

    @property
    def question(self) -> str:
        """The call, in words for a person."""
        return f"Call {self.tool.name} with {self.call.arguments}?"

    async def perform(self) -> Any:
        raise ApprovalNeeded(
            f"the tool {self.tool.name} needs approval, and nobody can be asked; run the agent in store.run, "
            "or answer with taktio.handle(agent.run(...), {ToolApproval: function})"
        )

    def describe(self) -> dict[str, Any]:
        return {"name": f"Approval {self.tool.name}", "kind": "approval"}

    def __repr__(self) -> str:
        return f"ToolApproval({self.tool.name})"


async def refusal_of(tool: Tool, call: ToolCall) -> ToolResult | None:
    """Ask for approval. Gives what to tell the model if there is none."""
    if answer := await ToolApproval(tool, call):
        return None
    if getattr(answer, "expired", False):
        return ToolResult("Nobody approved this call in time, so it was not made.", True)
    return ToolResult(f"A person refused this call. {getattr(answer, 'note', '')}".rstrip(), True)


class CallTool(Op[ToolResult]):
    """Run a tool as a model asked. A failure is a result too, so that the model can mend it.

    Args:
        tool: The tool.
        call: What the model asked of it.
    """

    journal_kind = "tool"
    _approved: ToolCall | None = None

    def __init__(self, tool: Tool, call: ToolCall) -> None:
        self.tool = tool
        self.call = call
        self._caller = CALLER.get()  # A journal performs the call in another task.

    @property
    def idempotent(self) -> bool:
        """Whether making the call twice does no harm."""
        return self.tool.idempotent

    @property
    def identity(self) -> dict[str, Any]:
        """What is asked, as data that msgspec encodes."""
        return {"tool": self.tool.name, "arguments": self.call.arguments}

    def describe(self) -> dict[str, Any]:
        return {
            "name": f"execute_tool {self.tool.name}",
            "kind": "tool",
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": self.tool.name,
            "gen_ai.tool.call.id": self.call.id,
        }

    def describe_result(self, result: ToolResult) -> dict[str, Any]:
        return {"error.type": "tool_error"} if result.is_error else {}

    async def perform(self) -> ToolResult:
        tool = self.tool
        if tool.approval and self._approved != self.call and (refusal := await refusal_of(tool, self.call)):
            return refusal
        try:
            with Bound(CALLER, Caller(self._caller.deps, self._caller.handlers, True)):
                async with time_limit(tool.timeout):
                    return await self._outcome()
        except TimeoutError:
            return ToolResult(
                f"{tool.name} did not finish in {tool.timeout:g} s; it may have had effects", True
            )

    async def _outcome(self) -> ToolResult:
        try:
            arguments = self.call.arguments.strip()
            result = await self.tool.run("{}" if arguments in ("", "null", '""') else arguments)
        except Exception as error:
            if (halt := halt_in(error)) is None:
                return failure_of(error)
        else:
            if isinstance(result, str):
                return ToolResult(_shortened(result))
            return replace(result, text=_shortened(result.text))
        raise halt

    def __repr__(self) -> str:
        return f"CallTool({self.tool.name})"


def failure_of(error: Exception) -> ToolResult:
    """What a model is told of a tool's exception."""
    text = _shortened(str(error))
    text = redact(text) if isinstance(error, ToolError) else f"{type(error).__name__}: {scrub(text)}"
    return ToolResult(_shortened(text), True)


def _shortened(text: str) -> str:
    """Short enough for a model's context, and free of the lone surrogates of undecodable file names."""
    if (excess := len(text) - RESULT_CHARACTERS_MAX) > 0:
        half = RESULT_CHARACTERS_MAX // 2
        text = f"{text[:half]}\n[{excess} characters left out]\n{text[-half:]}"
    return text if text.isascii() else text.encode(errors="replace").decode()


class FunctionTool(Tool):
    """What `@tool` makes. Calling it calls the function."""

    def __init__(
        self, function: Callable[..., Any], name: str | None, description: str | None, **options: Any
    ) -> None:
        fields, self._given_deps = _parameters_of(function)
        arguments, self._names = _arguments_type(fields)
        parameters = {key: value for key, value in schemas.json_schema(arguments).items() if key != "title"}
        description = description or inspect.getdoc(function) or ""
        super().__init__(name or function.__name__, description, parameters, **options)
        self.function = function
        self._needs_deps = ... in self._given_deps.values()
        self._is_async = inspect.iscoroutinefunction(function)
        self._decode = schemas.reading(arguments, strict=False)[1]  # Models write "3" for 3.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    async def run(self, arguments: str) -> str | ToolResult:
        try:
            decoded = self._decode(arguments)
        except (msgspec.DecodeError, ValueError) as error:
            raise ToolError(f"bad arguments for {self.name}: {error}") from None
        keywords = {name: getattr(decoded, field) for field, name in self._names.items()}
        if self._given_deps:
            deps = CALLER.get().deps
            keywords |= {
                name: deps for name, default in self._given_deps.items() if deps is not None or default is ...
            }
        if self._is_async:
            return _presented(await self.function(**keywords))
        return _presented(await ops.Call(partial(self.function, **keywords)))


def _presented(result: Any) -> str | ToolResult:
    if isinstance(result, (str, ToolResult)):
        return result
    parts: Sequence[Any] = result if isinstance(result, (list, tuple)) else [result]
    if media := tuple([part for part in parts if isinstance(part, Media)]):
        return ToolResult("\n".join([_as_text(p) for p in parts if not isinstance(p, Media)]), media=media)
    return _as_text(result)


def as_result(value: Any) -> ToolResult:
    """A call's result, from whatever a person gave in settling its unknown outcome."""
    result = _presented("The call was made, but its result was lost." if value is None else value)
    return ToolResult(result) if isinstance(result, str) else result


def _as_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else schemas.to_json(value).decode()
    except (TypeError, ValueError, RecursionError):
        return str(value)  # The effect has happened, so this must not pass for a failure.


def _parameters_of(function: Callable[..., Any]) -> tuple[list[tuple[str, Any, Any]], dict[str, Any]]:
    """The name, type and default of each that the model gives, and the defaults of the `Deps`."""
    if not hasattr(function, "__name__"):
        raise TypeError(
            f"a tool is a function or a method, not a {type(function).__name__}; wrap it in a def"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"a tool returns its result, but {function.__name__} yields; return a list")
    hints = get_type_hints(function, include_extras=True)
    fields, given_deps = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"a tool takes named arguments only, but {function.__name__} has {parameter}")
        if name == "self" and name not in hints:
            raise TypeError(
                f"{function.__name__} is a method; make a tool of it once bound, as tool(it.method)"
            )
        if name not in hints:
            raise TypeError(f"{function.__name__}'s parameter {name} needs an annotation, as `{name}: str`")
        default = ... if parameter.default is parameter.empty else parameter.default
        if _is_deps(hints[name]):
            given_deps[name] = default
        else:
            fields.append((name, hints[name], default))
    return fields, given_deps


def _is_deps(kind: Any) -> bool:
    """At any depth, as in `Deps[Database] | None`: or the model could supply it."""
    marks = getattr(getattr(kind, "__value__", kind), "__metadata__", ())  # Through a `type` alias too.
    return _FROM_THE_RUN in marks or any(map(_is_deps, get_args(kind)))


def _arguments_type(fields: list[tuple[str, Any, Any]]) -> tuple[type, dict[str, str]]:
    """A class that checks the arguments, and the parameter that each of its fields stands for."""
    if not any(
        schemas.needs_pydantic(kind) or schemas.needs_pydantic(default) for _, kind, default in fields
    ):
        defined = [(name, kind, _msgspec_default(default)) for name, kind, default in fields]
        struct = msgspec.defstruct("Arguments", defined, kw_only=True, forbid_unknown_fields=True)
        return struct, {name: name for name, _, _ in fields}
    import pydantic

    if mixed := [name for name, kind, _ in fields if schemas.has_meta(kind)]:
        raise TypeError(
            f"pydantic checks this tool, and would ignore the Meta of {mixed[0]}; use pydantic.Field"
        )
    # A model cannot have a field named `json`, `schema` or `_x`, so the real names are aliases.
    names = {f"field_{name}": name for name, _, _ in fields}
    typed: dict[str, Any] = {f"field_{name}": (kind, default) for name, kind, default in fields}
    config = pydantic.ConfigDict(extra="forbid", alias_generator=lambda field: names.get(field, field))
    return pydantic.create_model("Arguments", __config__=config, **typed), names


def _msgspec_default(default: Any) -> Any:
    if isinstance(default, (list, dict, set)) and default:  # msgspec refuses to share one between calls.
        return msgspec.field(default_factory=default.copy)
    return msgspec.NODEFAULT if default is ... else default


@overload
def tool(function: Callable[..., Any], /) -> FunctionTool: ...
@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    idempotent: bool = ...,
    timeout: float | None = ...,
    approval: bool = ...,
) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    timeout: float | None = 600,
    approval: bool = False,
) -> Any:
    """Make a tool of a function, whose annotations give the schema of its arguments.

    An async function runs in the agent's task, and a plain one on a thread. The annotations may use
    msgspec's types and bounds or pydantic's, and `Deps`. The function may return text, `Media`, a list
    of those, or any other value, which the model is given as JSON.

    Args:
        function: The function.
        name: What the model calls it. By default, the function's name.
        description: What the model is told of it. By default, the docstring.
        idempotent: A second call does no harm, so a durable run repeats one that a crash interrupted.
        timeout: The seconds that a call may take, or None.
        approval: Each call waits for a `ToolApproval`. If it is refused, the model is told.
    """
    options: dict[str, Any] = {"idempotent": idempotent, "timeout": timeout, "approval": approval}
    make: Any = partial(FunctionTool, name=name, description=description, **options)
    return make if function is None else make(function)
