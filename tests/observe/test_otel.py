import socket
import sys
from contextvars import copy_context

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from taktio import Exec, gather, observe, ops, race
from taktio.agents import Agent, Ask, Mock, RateLimited, Reply, ToolCall, Usage, tool
from taktio.http import Request
from taktio.observe.observers import on_behalf_of

CONVENTIONS = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


def test_an_agent_follows_the_genai_conventions(host, provider, exporter, caplog):
    @tool
    async def look_up(word: str) -> str:
        with provider.get_tracer("another library").start_as_current_span("query"):
            await ops.Nop()
        return "private result"

    call = ToolCall("call-1", "look_up", '{"word": "private"}')
    model = Mock(
        [call, Reply("private answer", usage=Usage(120, 30, 100), model="m-1", cost=0.25)], model="m"
    )
    program = Agent(model, tools=[look_up], name="clerk").run("private question")
    assert host(observe.traced(program, name="job", tracer_provider=provider)).text == "private answer"

    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert [(span.name, span.parent and names[span.parent.span_id], span.kind) for span in spans] == [
        ("chat m", "invoke_agent clerk", SpanKind.CLIENT),
        ("query", "execute_tool look_up", SpanKind.INTERNAL),
        ("execute_tool look_up", "invoke_agent clerk", SpanKind.INTERNAL),
        ("chat m", "invoke_agent clerk", SpanKind.CLIENT),
        ("invoke_agent clerk", "job", SpanKind.INTERNAL),
        ("job", None, SpanKind.INTERNAL),
    ]
    assert dict(spans[3].attributes).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "mock"),
        ("gen_ai.request.model", "m"),
        ("gen_ai.response.model", "m-1"),
        ("gen_ai.usage.input_tokens", 120),
        ("gen_ai.usage.output_tokens", 30),
        ("gen_ai.usage.cache_read.input_tokens", 100),
        ("taktio.cost", 0.25),
    }
    assert spans[2].attributes["gen_ai.tool.call.id"] == "call-1"
    assert {name for span in spans for name in span.attributes if name.startswith("gen_ai.")} <= CONVENTIONS
    assert not any("private" in span.to_json() for span in spans)
    assert not caplog.records  # OpenTelemetry logs what it thinks is misuse.


def test_a_task_that_performs_for_another_joins_its_section(provider, exporter):
    async def perform(asker):
        on_behalf_of(asker)
        await Ask(Mock(["hi"]), "hi")

    async def main():
        with observe.section("plan"):
            asker = copy_context()
        await gather(perform(asker))

    Exec(observe.traced(main(), tracer_provider=provider))
    plan, chat, _ = exporter.get_finished_spans()
    assert chat.parent.span_id == plan.context.span_id


def test_a_failure_is_an_error_and_a_cancellation_is_not(provider, exporter):
    async def main():
        await race(Ask(Mock(lambda _: ops.Sleep(60), model="slow"), "hi"), ops.Nop())
        await Ask(Mock([RateLimited("private")], model="busy"), "hi")

    with pytest.raises(RateLimited):
        Exec(observe.traced(main(), tracer_provider=provider))
    slow, busy, whole = exporter.get_finished_spans()
    assert (slow.status.status_code, slow.attributes["taktio.cancelled"]) == (StatusCode.UNSET, True)
    for span in (busy, whole):
        assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "RateLimited")
        assert "private" not in span.to_json()


def test_a_request_gives_its_host_but_not_its_path(provider, exporter):
    async def answer(listener):
        peer, _ = await ops.Accept(listener)
        with peer:
            await ops.Recv(peer, 4096)
            await ops.Send(peer, b"HTTP/1.1 503 Busy\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        request = Request("GET", f"http://127.0.0.1:{listener.getsockname()[1]}/private?key=private")
        Exec(observe.traced(gather(answer(listener), request), tracer_provider=provider))
    span, _ = exporter.get_finished_spans()
    assert (span.name, span.kind, span.status.status_code) == ("GET", SpanKind.CLIENT, StatusCode.ERROR)
    assert (span.attributes["server.address"], span.attributes["http.response.status_code"]) == (
        "127.0.0.1",
        503,
    )
    assert "private" not in span.to_json()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(ImportError, match="pip install opentelemetry-api"):
        Exec(observe.traced(ops.Nop()))
