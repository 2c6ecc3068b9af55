"""OpenTelemetry spans. Operations name their own attributes, after the GenAI conventions."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, TypeVar

from taktio.core.lowlevel import check_program, discard
from taktio.observe.describing import ERROR, Attributes, is_cancellation
from taktio.observe.observers import observed

T = TypeVar("T")

_TOO_SMALL = ("io", "wait")  # A span for each read of a streamed reply would bury the rest.
_REMOTE = ("model", "http")


async def traced(program: Awaitable[T], *, name: str | None = None, tracer_provider: Any = None) -> T:
    """Run `program` in a span, with one inside it for each model call, tool, request, step and process.

    Args:
        program: A coroutine, an operation or an Expr.
        name: The outer span's name, if not the program's own.
        tracer_provider: Where spans go, if not to the provider that the application has set.
    """
    check_program(program)
    try:
        tracer = _Tracer(tracer_provider)
    except ImportError as error:
        discard(program)
        raise ImportError("traced() needs OpenTelemetry: pip install opentelemetry-api") from error
    return await observed(program, tracer, name)


class _Tracer:
    """Parents come from OpenTelemetry's own context, so that other libraries' spans nest with ours."""

    def __init__(self, provider: Any) -> None:
        from opentelemetry import context, trace

        self._context = context
        self._trace = trace
        self._tracer = trace.get_tracer("taktio", tracer_provider=provider)

    def begin(self, about: Attributes, parent: object) -> object:
        if about["kind"] in _TOO_SMALL:
            return None
        kinds = self._trace.SpanKind
        span = self._tracer.start_span(
            about["name"],
            kind=kinds.CLIENT if about["kind"] in _REMOTE else kinds.INTERNAL,
            attributes={key: value for key, value in about.items() if key not in ("name", "kind")},
        )
        return span, self._context.attach(self._trace.set_span_in_context(span))

    def rejoin(self, begun: Any) -> None:
        self._context.attach(self._trace.set_span_in_context(begun[0]))

    def end(self, begun: Any, outcome: Attributes, error: BaseException | None) -> None:
        span, restore = begun
        if not isinstance(error, GeneratorExit):  # That one may come in some other context.
            self._context.detach(restore)
        span.set_attributes(outcome)
        if is_cancellation(error):
            span.set_attribute("taktio.cancelled", True)
        elif ERROR in outcome:
            span.set_status(self._trace.StatusCode.ERROR)
        span.end()
