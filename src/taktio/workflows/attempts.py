"""A failed run is retried as a new one. Their ids are ID, ID.2, ID.3 and so on."""

import re

from msgspec.structs import replace

from taktio.durable import NotFound, RunInfo, Store

from .values import Request


def _next_id(run_id: str, is_retry: bool) -> str:
    numbered = re.fullmatch(r"(.*)\.([0-9]+)", run_id) if is_retry else None
    return f"{numbered[1]}.{int(numbered[2]) + 1}" if numbered else f"{run_id}.2"


def retry_request(request: Request) -> Request:
    run_id = _next_id(request.run_id or "", request.retry_of is not None)
    return replace(request, run_id=run_id, retry_of=request.run_id, assistant_calls=0)


def recorded_request(store: Store, run_id: str) -> Request:
    request: Request = store.resume(run_id).args[0]  # type: ignore[attr-defined]
    return request


def latest_attempt(store: Store, request: Request) -> tuple[Request, RunInfo | None]:
    """The last run of `request` that the store knows, if there is any."""
    found: tuple[Request, RunInfo | None] = request, None
    try:
        while True:
            info = store.status(request.run_id or "")
            found = recorded_request(store, info.id), info
            if info.status != "failed":
                break
            request = retry_request(request)
    except NotFound:
        pass
    return found
