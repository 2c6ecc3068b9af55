"""Escalations. Each is stored with the change that caused it, and sent until it is taken."""

from __future__ import annotations

import hmac
import shlex
from hashlib import sha256
from sqlite3 import Connection
from typing import Any

import msgspec

from taktio import http, ops, timeout
from taktio._guard import redact
from taktio.loops.commands import call, execute, log, secret
from taktio.loops.definition import Escalation, Loop
from taktio.loops.ledger import LoopLedger, text
from taktio.loops.records import WorkFailed, in_words


def sign(key: str, body: bytes) -> str:
    return "sha256=" + hmac.new(key.encode(), body, sha256).hexdigest()


def command_line(ledger: LoopLedger, verb: str, *keys: str) -> str:
    loop = ledger.loop
    if loop.file is None:
        return f"taktio.loops.{verb}({', '.join(['loop', *map(repr, keys)])}, store={ledger.store!r})"
    dashes = ["--"] if any(key.startswith("-") for key in keys) else []
    return shlex.join(["taktio", "loop", verb, "--store", ledger.store, *dashes, loop.file, *keys])


def post(
    db: Connection, loop: Loop, occasion: str, kind: str, reason: str, answers: list[str], **more: Any
) -> None:
    """Store a notice, once for each `occasion`."""
    id = sha256(ascii((loop.name, kind, occasion)).encode()).hexdigest()[:32]
    reason = redact(reason)
    summary = f"{loop.name}: {more['key']!r}: {reason}" if "key" in more else f"{loop.name}: {reason}"
    body = {
        "version": 1,
        "id": id,
        "loop": loop.name,
        "kind": kind,
        "reason": reason,
        "answers": answers,
        **more,
    }
    body["text"] = "\n".join(filter(None, [summary, more.get("evidence"), *answers]))
    if db.execute("INSERT OR IGNORE INTO notices VALUES (?, NULL, ?)", (id, redact(text(body)))).rowcount:
        log(loop, "\n  ".join([summary.partition(": ")[2], *answers]))


class Outbox:
    def __init__(self, ledger: LoopLedger) -> None:
        self.retry_at: float | None = None
        self._ledger = ledger
        self._pause = 5.0

    async def flush(self) -> None:
        ledger, loop, now = self._ledger, self._ledger.loop, await ops.Now()
        if self.retry_at is not None and now < self.retry_at <= now + 3600:
            return
        self.retry_at = None
        while unsent := await ledger.do(_first_unsent):
            try:
                if loop.escalation is not None:
                    await _send(loop, loop.escalation, unsent[0], unsent[1].encode())
            except Exception as error:
                log(loop, f"an escalation was not delivered, and will be sent again: {in_words(error)}")
                self.retry_at, self._pause = now + self._pause, min(self._pause * 2, 3600)
                await ledger.do(Connection.execute, _TO_THE_BACK, unsent[:1])
                return
            self._pause = 5.0
            await ledger.do(Connection.execute, "UPDATE notices SET sent = ? WHERE id = ?", (now, unsent[0]))


# A notice that is always refused must not hold up the others.
_TO_THE_BACK = "UPDATE notices SET rowid = (SELECT max(rowid) + 1 FROM notices) WHERE id = ?"


def _first_unsent(db: Connection) -> Any:
    return db.execute("SELECT id, body FROM notices WHERE sent IS NULL ORDER BY rowid LIMIT 1").fetchone()


async def _send(loop: Loop, to: Escalation, id: str, body: bytes) -> None:
    async with timeout(to.timeout):
        if to.command:
            await execute(loop, to.command, loop.folder, {}, body + b"\n", None)
        elif to.python:
            await call(to.python.call, msgspec.json.decode(body))
        else:
            headers = {"Content-Type": "application/json", "X-GitHub-Delivery": id}
            if to.secret_env:
                headers["X-Hub-Signature-256"] = sign(secret(to.secret_env), body)
            url = to.webhook or secret(to.webhook_env or "")
            response = await http.Request("POST", url, headers=headers, content=body)
            if response.status // 100 != 2:
                raise WorkFailed(f"the webhook answered {response.status}")
