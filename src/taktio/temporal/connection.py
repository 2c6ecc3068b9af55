"""Reaching a server, by the SDK's conventions."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client, WorkflowHandle
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from taktio.durable import StoreError
from taktio.temporal.messages import Start, unpack

T = TypeVar("T")

CONNECT_SECONDS = 10
CALL_AT_MOST = timedelta(seconds=10)
_ASK_AGAIN_SECONDS, _ASKS_MAX = 0.1, 300
AWAY = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.UNAUTHENTICATED,
)
_ADVICE = (
    "check the address, TEMPORAL_TLS and TEMPORAL_API_KEY, or start a server with `temporal server start-dev`"
)
# The SDK says why only in the text of a Rust error.
_CAUSES = {
    "refused": ("the connection was refused", _ADVICE),
    "InvalidContentType": ("it does not speak TLS", "unset TEMPORAL_API_KEY and the TEMPORAL_TLS settings"),
    "InvalidCertificate": (
        "its certificate is not trusted",
        "name its authority with TEMPORAL_TLS_SERVER_CA_CERT_PATH, and check TEMPORAL_TLS_SERVER_NAME",
    ),
}


@cache
def _forward_logs() -> None:
    """The SDK's core would print its warnings on standard output, in the middle of a command's JSON."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    telemetry = TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding))
    with suppress(RuntimeError):  # The application has a runtime already.
        Runtime.set_default(Runtime(telemetry=telemetry))


@cache
def sdk_loop() -> asyncio.AbstractEventLoop:
    """The SDK needs asyncio, and callers may have none."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="taktio-temporal", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=sdk_loop.cache_clear)


@dataclass(frozen=True, repr=False)  # `options` may hold a key.
class Target:
    address: str
    namespace: str
    task_queue: str
    options: dict[str, Any]

    @classmethod
    def of(cls, address: str | None, namespace: str | None, task_queue: str | None) -> Target:
        """What is not given comes from the TEMPORAL_ variables, and then from temporal.toml."""
        try:
            options: dict[str, Any] = dict(ClientConfig.load_client_connect_config())
        except (RuntimeError, OSError) as error:
            raise StoreError(f"Temporal's client settings cannot be read: {error}") from None
        usual_address, usual_namespace = options.pop("target_host", None), options.pop("namespace", None)
        return cls(
            (address or usual_address or "localhost:7233").strip(),
            namespace or usual_namespace or "default",
            task_queue or os.environ.get("TEMPORAL_TASK_QUEUE") or "taktio",
            options,
        )

    async def connect(self) -> Client:
        if "://" in self.address:
            raise StoreError(
                f"a Temporal address is HOST:PORT, not {self.address!r}; for TLS, set TEMPORAL_TLS=true"
            )
        _forward_logs()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await Client.connect(self.address, namespace=self.namespace, **self.options)
        except (RuntimeError, ValueError, TimeoutError) as error:
            raise self.unreachable(error) from None

    def refusal(self, error: RPCError) -> StoreError:
        if error.status == RPCStatusCode.NOT_FOUND:
            return StoreError(
                f"Temporal at {self.address} has no namespace {self.namespace!r}; name one with --namespace "
                "or TEMPORAL_NAMESPACE, or make it with `temporal operator namespace create`"
            )
        if error.status in AWAY:
            return self.unreachable(error)
        return StoreError(f"Temporal at {self.address} refused a request: {error}")

    def unreachable(self, error: Exception) -> StoreError:
        said = str(error)
        unknown = said[:300] or "it did not answer", _ADVICE
        cause, advice = next((known for sign, known in _CAUSES.items() if sign in said), unknown)
        return StoreError(f"cannot reach Temporal at {self.address} ({cause}); {advice}")


async def ask(handle: WorkflowHandle[Any, Any], query: str, kind: type[T], *args: int, **options: Any) -> T:
    """A query's answer. A run gives none while it is on its way to a new execution."""
    for _ in range(_ASKS_MAX):
        if answer := await handle.query(query, args=args, **options):
            return unpack(answer, kind)
        await asyncio.sleep(_ASK_AGAIN_SECONDS)
    raise RPCError("the run is still on its way to a new execution", RPCStatusCode.DEADLINE_EXCEEDED, b"")


async def ask_all(
    handle: WorkflowHandle[Any, Any], query: str, kind: type[T], first: int, *args: int, **options: Any
) -> list[T]:
    """All the pages of an answer, from its item number `first`."""
    items: list[T] = []
    while page := await ask(handle, query, list[kind], first + len(items), *args, **options):  # type: ignore[valid-type]
        items += page
    return items


async def latest_events(client: Client, run_id: str, execution: str) -> AsyncIterator[HistoryEvent]:
    """A history, from its end. Pages are short at first, as one event may hold megabytes."""
    which = WorkflowExecution(workflow_id=run_id, run_id=execution)
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=which, maximum_page_size=16
    )
    while True:
        page = await client.workflow_service.get_workflow_execution_history_reverse(request, retry=True)
        for event in page.history.events:
            yield event
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token
        request.maximum_page_size = min(2 * request.maximum_page_size, 1000)


async def first_input(handle: WorkflowHandle[Any, Any]) -> Start:
    event = await anext(handle.fetch_history_events(page_size=1))
    return unpack(event.workflow_execution_started_event_attributes.input.payloads[0].data, Start)
