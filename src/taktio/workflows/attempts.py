"""A failed run is retried as a new one. Their ids are ID, ID.2, ID.3 and so on."""

import os
import re
from dataclasses import dataclass

from msgspec.structs import replace

from taktio.durable import Budget, NotFound, Store, Unrecordable

from .folder import read_meta, run_folder
from .values import Request
from .version import Unreadable

_STATUSES = {"done": "completed", "parked": "waiting", "ready": "answered"}


@dataclass(frozen=True)
class Attempt:
    request: Request
    status: str = "pending"
    error: str | None = None

    @property
    def run_id(self) -> str:
        return self.request.run_id or ""


def recorded_request(store: Store, run_id: str) -> Request:
    try:
        request: Request = store.resume(run_id).args[0]  # type: ignore[attr-defined]
    except Unrecordable as error:
        raise Unreadable(f"run {run_id!r} is from a later release ({error}); upgrade taktio") from None
    return request


def check_unmoved(store: Store, request: Request) -> None:
    """A run's prompts and steps hold its paths, so it cannot be replayed with others."""
    if "://" not in store.path and not os.path.isdir(request.project_dir):  # A server's runs work elsewhere.
        raise ValueError(
            f"run {request.run_id!r} began in {request.project_dir}, which is gone, and can go on only "
            "there; move the project back, or make that path a link to it"
        )


def latest_attempt(store: Store | None, request: Request) -> Attempt:
    latest = Attempt(request)
    while found := _look_up(store, request):
        latest, request = found, _retry(found.request)
        if found.status != "failed":
            break
    return latest


def go_on(store: Store, attempt: Attempt, *, reopen: bool, budget: Budget | None) -> Request:
    """The request that takes `attempt` further. A run that was stopped stays so, unless `reopen`."""
    if attempt.status != "completed":
        check_unmoved(store, attempt.request)
    if attempt.status == "failed" and _meta(attempt.request).get("status") == "failed":
        return _retry(attempt.request)
    # Any other failure was not the workflow's, but such as a full disk. The journal knows where it struck.
    if attempt.status == "failed" or (attempt.status in ("stopped", "over_budget") and (reopen or budget)):
        store.reopen(attempt.run_id, budget=budget)
    return attempt.request


def _look_up(store: Store | None, request: Request) -> Attempt | None:
    try:
        if store is not None:
            info = store.status(request.run_id or "")
            status = _STATUSES.get(info.status, info.status)
            return Attempt(recorded_request(store, info.id), status, info.reason or None)
    except NotFound:
        pass
    meta = _meta(request)  # A run that was pruned from the store must not be taken for a new one.
    is_over = meta.get("status") in ("completed", "failed")
    return Attempt(request, meta["status"], meta.get("error")) if is_over else None


def _meta(request: Request) -> dict[str, str]:
    return read_meta(run_folder(request.project_dir, request.run_id or ""))


def _retry(request: Request) -> Request:
    numbered = re.fullmatch(r"(.*)\.([0-9]+)", request.run_id or "") if request.retry_of else None
    run_id = f"{numbered[1]}.{int(numbered[2]) + 1}" if numbered else f"{request.run_id}.2"
    return replace(request, run_id=run_id, retry_of=request.run_id, assistant_calls=0)
