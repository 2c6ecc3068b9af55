"""A web service whose refunds survive `kill -9`. It needs `pip install fastapi uvicorn`.

    python examples/service.py 8000
    curl -X PUT localhost:8000/refunds/order-7
    curl -N localhost:8000/refunds/order-7/events
    curl -X POST localhost:8000/refunds/order-7/approval

Kill it at any moment and start it again, or start several on other ports. It has no sign-in, so it listens
on this machine alone.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec
import uvicorn
from fastapi import FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from taktio.durable import Approval, NotFound, Store, idempotency_key, step

store = Store(".taktio/runs.db")


def look_up(order: str) -> int:
    return 40


async def pay(order: str, dollars: int) -> str:
    """Stands for a bank, which drops a request whose key it has seen."""
    Path("bank").mkdir(exist_ok=True)
    Path("bank", idempotency_key()).write_text(f"{order} {dollars}\n")
    await asyncio.sleep(1)
    return f"refunded ${dollars}"


async def refund(order: str) -> str:
    dollars = await step(look_up, order, idempotent=True)
    if not await Approval(f"Refund ${dollars} for {order}?"):
        return "refused"
    return await step(pay, order, dollars, idempotent=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    server = asyncio.create_task(store.serve(limit=50))
    yield
    server.cancel()
    with suppress(asyncio.CancelledError):
        await server


app = FastAPI(lifespan=lifespan)


@app.exception_handler(NotFound)
def not_found(request: Request, error: NotFound) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404)


@app.put("/refunds/{order}", status_code=202)
def start(order: str) -> dict[str, str]:
    return {"status": store.start(order, refund, order).status}


@app.post("/refunds/{order}/approval", status_code=204)
def approve(order: str) -> None:
    store.approve(order, by="web")


@app.get("/refunds/{order}/events")
def events(order: str, last_event_id: Annotated[int, Header(ge=0, lt=2**53)] = 0) -> StreamingResponse:
    store.status(order)  # So that an unknown order is a 404, and not a broken stream.

    async def lines() -> AsyncIterator[bytes]:
        async for event in store.events(order, after=last_event_id):
            yield b"id: %d\ndata: %s\n\n" % (event.id, msgspec.json.encode(event))

    return StreamingResponse(lines(), media_type="text/event-stream")


if __name__ == "__main__":
    uvicorn.run(
        app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000, timeout_graceful_shutdown=2
    )
