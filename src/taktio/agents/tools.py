"""Tools: what a model is told of one, and a call to one as an operation."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints, overload

import msgspec

from taktio import Op, ops
from taktio import timeout as time_limit
from taktio.agents.messages import ToolCall, ToolResult
from taktio.agents.schema import json_schema

RESULT_CHARACTERS_MAX = 100_000
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What both OpenAI and Anthropic accept.


class ToolError(Exception):
    """Raise this in a tool to tell the model just this message."""


class Tool(ABC):
    """Something that a model may call. `parameters` is the JSON Schema of its arguments."""

    ordered = False  # Whether a turn that calls it has its calls made one by one, in the model's order.

    def __init__(
        self,
        name: str,
        description: str,
        parameters: dict[str, Any],
        *,
        idempotent: bool,
        timeout: float | None,
    ) -> None:
        if not _NAME.fullmatch(name):
            raise ValueError(f"a tool's name is 1 to 64 of A-Z, a-z, 0-9, _ and -, not {name!r}; pass name=")
        self.name = name
        self.description = description
        self.parameters = parameters
        self.idempotent = idempotent
        self.timeout = timeout

    @abstractmethod
    async def run(self, arguments: str) -> str:
        """Do the work, given the JSON text that the model wrote."""

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


class CallTool(Op[ToolResult]):
    """Run a tool as a model asked. A failure is a result too, so that the model can mend it."""

    def __init__(self, tool: Tool, call: ToolCall) -> None:
        self.tool = tool
        self.call = call

    @property
    def idempotent(self) -> bool:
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
        limit = self.tool.timeout
        try:
            async with time_limit(limit):
                return await self._outcome()
        except TimeoutError:
            return ToolResult(
                f"{self.tool.name} did not finish in {limit:g} s; it may have had effects", True
            )

    async def _outcome(self) -> ToolResult:
        try:
            return ToolResult(_presentable(await self.tool.run(self.call.arguments.strip() or "{}")))
        except ToolError as error:
            return ToolResult(_presentable(str(error)), True)
        except Exception as error:
            return ToolResult(_presentable(f"{type(error).__name__}: {error}"), True)

    def __repr__(self) -> str:
        return f"CallTool({self.tool.name})"


def _presentable(text: str) -> str:
    """Short enough for a model's context, and free of the lone surrogates of undecodable file names."""
    if (excess := len(text) - RESULT_CHARACTERS_MAX) > 0:
        half = RESULT_CHARACTERS_MAX // 2
        text = f"{text[:half]}\n[{excess} characters left out]\n{text[-half:]}"
    return text if text.isascii() else text.encode(errors="replace").decode()


class FunctionTool(Tool):
    """What `@tool` makes. Calling it calls the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None,
        description: str | None,
        idempotent: bool,
        timeout: float | None,
    ) -> None:
        arguments = _arguments_of(function)
        parameters = {key: value for key, value in json_schema(arguments).items() if key != "title"}
        description = description or inspect.getdoc(function) or ""
        super().__init__(
            name or function.__name__, description, parameters, idempotent=idempotent, timeout=timeout
        )
        self.function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._decoder = msgspec.json.Decoder(arguments, strict=False)  # Models write "3" for 3.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    async def run(self, arguments: str) -> str:
        try:
            keywords = msgspec.structs.asdict(self._decoder.decode(arguments))
        except msgspec.DecodeError as error:
            raise ToolError(f"bad arguments for {self.name}: {error}") from None
        if self._is_async:
            result = await self.function(**keywords)
        else:
            result = await ops.Call(partial(self.function, **keywords))
        # The effect has happened, so a result that JSON cannot hold must not pass for a failure.
        return result if isinstance(result, str) else msgspec.json.encode(result, enc_hook=str).decode()


def _arguments_of(function: Callable[..., Any]) -> type[msgspec.Struct]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"a tool returns its result, but {function.__name__} yields; return a list")
    hints = get_type_hints(function, include_extras=True)
    fields: list[Any] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"a tool takes named arguments only, but {function.__name__} has {parameter}")
        if name not in hints:
            raise TypeError(f"{function.__name__}'s parameter {name} needs an annotation, as `{name}: str`")
        default = msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default
        if isinstance(default, (list, dict, set)) and default:  # msgspec refuses to share one between calls.
            default = msgspec.field(default_factory=default.copy)
        fields.append((name, hints[name], default))
    return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)


@overload
def tool(function: Callable[..., Any], /) -> FunctionTool: ...
@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    idempotent: bool = ...,
    timeout: float | None = ...,
) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    timeout: float | None = 600,
) -> Any:
    """Make a tool of a function: its docstring is the description, and its annotations the schema.

    An async function runs in the agent's task, and a plain one on a thread. Say `idempotent=True` if a
    second call does no harm: a durable run then repeats a call that a crash interrupted.
    """
    make = partial(FunctionTool, name=name, description=description, idempotent=idempotent, timeout=timeout)
    return make if function is None else make(function)
