"""Kill durable runs with SIGKILL at random moments, and check what the journal promises.

    python tests/long/crash.py [--kills 1000] [--seed N]

A worker, forked from this warm process, drives a few runs and is killed. An operator answers approvals
and is killed with it. Effects append to a file, which is the outside world. After every kill:

    no step that had been recorded is performed again,
    no unsafe effect happens twice,
    no approval that was acknowledged is lost.

A kill leaves the page cache intact, so this says nothing of a power cut.
"""

import argparse
import asyncio
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import taktio
from taktio import ops
from taktio.durable import Approval, NotFound, OutcomeUnknown, Parked, Store, idempotency_key, step

RUNS = 4  # At a time.
ROUNDS = 12


def append(path, line):
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(fd, f"{line}\n".encode())
    os.close(fd)


def lines(path):
    return [line.split() for line in Path(path).read_text().splitlines()] if os.path.exists(path) else []


async def effect(world, name):
    await ops.Sleep(random.random() / 2000)
    append(world, f"{name} {idempotency_key()}")
    await asyncio.sleep(random.random() / 2000)
    return name


def blocking_effect(world, name):
    append(world, f"{name} {idempotency_key()}")
    return name


def happened(world, key):
    return any(line[1] == key for line in lines(world))


def act(world, name, function=effect):
    return step(function, world, name, idempotent=name.startswith("safe"), name=name)


async def reconciled(world, name):
    while True:
        try:
            return await act(world, name)
        except OutcomeUnknown as unknown:
            if await step(happened, world, unknown.key, idempotent=True):
                return name


async def program(world):
    winners, answers = [], []
    try:
        for turn in range(ROUNDS):
            await act(world, f"unsafe-{turn}", blocking_effect)
            async with taktio.timeout(3600):
                await taktio.gather(act(world, f"safe-{turn}"), reconciled(world, f"checked-{turn}"))
            winners.append(await taktio.race(act(world, f"safe-a{turn}"), act(world, f"safe-b{turn}")))
            await act(world, f"safe-after-{winners[-1]}")
            if turn % 3 == 0:
                pair = await taktio.gather(*[Approval("Go on?", id=f"{side}{turn}") for side in "xy"])
                answers += [[f"{side}{turn}", answer.note] for side, answer in zip("xy", pair, strict=True)]
    finally:
        await act(world, "unsafe-finally")
    return winners, answers


def work(path, worlds):
    async def drive(run_id, world):
        with suppress(Parked):
            await store.run(run_id, program, world, wait=random.random() < 0.8)

    store = Store(path)
    everything = taktio.gather(*[drive(*item) for item in worlds.items()])
    taktio.Exec(everything) if random.random() < 0.7 else asyncio.run(taktio.aio.Exec(everything))


def operate(path, worlds):
    store = Store(path)
    while True:
        for run_id, world in worlds.items():
            with suppress(NotFound):
                for wait in store.status(run_id).waiting:
                    if wait.kind == "approval":
                        store.approve(run_id, wait.id, note=(note := os.urandom(4).hex()))
                        append(f"{world}.acknowledged", f"{wait.id} {note}")
        time.sleep(0.002)


def fork(function, *args):
    if pid := os.fork():
        return pid
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill(pid):
    """Whether the process was still alive."""
    os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    check(code in (0, -signal.SIGKILL), f"a process ended with status {code}")
    return code != 0


def check(condition, failure):
    if not condition:
        sys.exit(f"FAILED: {failure}")


class Audit:
    """One run, as the outside world saw it."""

    def __init__(self, store, run_id, world, totals):
        self.store, self.run_id, self.world, self.totals = store, run_id, world, totals
        self.recorded = {}  # How often each effect had happened when its step was first seen recorded.

    def review(self):
        """Check the promises, settle unknown outcomes as a person would, and say whether the run is done."""
        counts = Counter(name for name, _ in lines(self.world))
        try:
            history, info = self.store.history(self.run_id), self.store.status(self.run_id)
        except NotFound:
            check(not counts, f"{self.run_id} had effects before it was in the store")
            return False
        for name, count in counts.items():
            check(count == 1 or name.startswith("safe"), f"{self.run_id}: {name} happened {count} times")
            check(
                count == self.recorded.get(name, count), f"{self.run_id}: {name} was recorded, then repeated"
            )
        for entry in history:
            if entry.outcome == "ok" and entry.label in counts:
                self.recorded.setdefault(entry.label, counts[entry.label])
        kept = [
            [entry.label.split()[1][:-1], entry.answer.note]
            for entry in history
            if entry.answer is not None and entry.kind == "approval"
        ]
        for answer in lines(f"{self.world}.acknowledged"):
            check(answer in kept, f"{self.run_id}: the approval {answer} was lost")
        check(info.status in ("interrupted", "parked", "ready", "done"), f"{self.run_id} is {info}")
        for wait in info.waiting:
            if wait.kind == "unknown":
                verdict = {"value": wait.text} if happened(self.world, wait.key) else {"retry": True}
                self.store.resolve(self.run_id, wait.step, **verdict)
                self.totals["unknown outcomes settled by the operator"] += 1
        if info.status == "done":
            self.close(counts, history)
        return info.status == "done"

    def close(self, counts, history):
        winners, answers = taktio.Exec(self.store.run(self.run_id, program, self.world))
        names = [f"{kind}-{turn}" for kind in ("unsafe", "safe", "checked") for turn in range(ROUNDS)]
        check(all(counts[name] for name in names), f"{self.run_id}: an effect is missing")
        check(lines(self.world)[-1][0] == "unsafe-finally", f"{self.run_id} cleaned up too soon")
        followed = {name.removeprefix("safe-after-") for name in counts if name.startswith("safe-after-")}
        check(followed == set(winners), f"{self.run_id}: a race changed its winner")
        check(len(set(map(tuple, lines(self.world)))) == len(counts), f"{self.run_id}: a key changed")
        acknowledged = lines(f"{self.world}.acknowledged")
        check(all(answer in answers for answer in acknowledged), f"{self.run_id}: an approval went astray")
        self.totals["runs finished"] += 1
        self.totals["steps"] += len(history)
        self.totals["approvals acknowledged"] += len(acknowledged)
        self.totals["idempotent effects repeated"] += counts.total() - len(counts)
        self.totals["unknown outcomes reconciled by the program"] += sum(
            e.outcome == "unknown" for e in history
        )


def main(kills, seed, folder):
    chance, totals, audits = random.Random(seed), Counter(), []
    store, serial = Store(f"{folder}/runs.db"), 0
    while totals["kills"] < kills or audits:
        while totals["kills"] < kills and len(audits) < RUNS:
            serial += 1
            audits.append(Audit(store, f"run-{serial}", f"{folder}/world-{serial}", totals))
        worlds = {audit.run_id: audit.world for audit in audits}
        processes = [fork(work, store.path, worlds), fork(operate, store.path, worlds)]
        # The last runs get ever longer, or on a busy machine they might never finish.
        time.sleep(chance.uniform(0.005, 0.08) + 0.05 * max(0, totals["kills"] - kills))
        totals["kills"] += kill(processes[0])  # Only a worker that had not yet finished counts.
        kill(processes[1])
        audits = [audit for audit in audits if not audit.review()]
    store.close()
    with closing(sqlite3.connect(store.path)) as db:
        check(db.execute("PRAGMA integrity_check").fetchall() == [("ok",)], "the store is damaged")
    for name, count in totals.items():
        print(f"{count:>8,}  {name}")
    print("No recorded step was repeated, no unsafe effect duplicated, and no acknowledged approval lost.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the kills")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.kills, options.seed, scratch)
