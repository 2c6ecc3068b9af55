"""Recurring loops at length: python tests/long/loops.py [year] [kills] [flat] [idle]"""

import gc
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from datetime import date, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from statistics import median
from zoneinfo import ZoneInfo

from taktio import Event, Exec, loops, ops, race
from taktio.testing import SimulatedBackend

DAY = 86_400


def year(days=365, seed=1, start=date(2026, 1, 1)):
    """02:30 in Berlin each day, through outages, interruptions, failed attempts and a flaky pager."""
    chance, zone = random.Random(seed), ZoneInfo("Europe/Berlin")
    effects, paged, faults = Counter(), Counter(), Counter()
    crash = [Event()]

    def fault(name, odds):
        faults[name] += (happens := chance.random() < odds)
        return happens

    async def act(attempt):
        if fault("failed attempts", 0.25):
            raise OSError(f"injected {chance.random()}")
        if fault("interruptions", 0.15):
            crash[0].set()
        await ops.Sleep(chance.uniform(1, 3000))
        await ops.Call(effects.update, [attempt.item["due"]])

    async def page(notice):
        if fault("refused escalations", 0.5):
            raise OSError("injected")
        paged[notice["key"]] += 1

    loop = loops.define(
        "year",
        objective="Once a day.",
        triggers={"cron": "30 2 * * *", "timezone": zone.key, "missed": "all"},
        action=act,
        gates=lambda attempt: True,
        escalation=page,
        state={"keep": "400d"},
        budget={"item": {"attempts": 2}},
    )
    began = datetime(start.year, start.month, start.day, tzinfo=zone).timestamp()

    async def live():
        await race(loops.serve(loop), ops.Sleep(600))
        while (left := began + (days - 0.2) * DAY - await ops.Now()) > 0:
            crash[0] = Event()
            await race(loops.serve(loop), crash[0].wait(), ops.Sleep(min(left, chance.uniform(0, 9 * DAY))))
            if left > 14 * DAY and fault("outages", 0.4):
                await ops.Sleep(chance.uniform(0, 3 * DAY))

    Exec(live(), backend=SimulatedBackend(seed, start=began))
    escalated = {concern.key for concern in loops.status(loop).concerns}
    dues = {receipt.key: receipt.input["due"] for receipt in loops.receipts(loop)}
    assert sorted(due[:10] for due in dues.values()) == [str(start + timedelta(n)) for n in range(days)]
    assert effects == {due: 1 for key, due in dues.items() if key not in escalated}
    assert paged == dict.fromkeys(escalated, 1)
    return f"{days} rounds: {len(effects)} done once, {len(escalated)} escalated once; {dict(faults)}"


def kills(count=10_000, longest=2.5):
    """The action appends its key to a file, and is not idempotent."""
    Path("queue.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in range(count)))
    Path("work.py").write_text(
        "def act(attempt):\n    with open('effects', 'a') as file:\n        file.write(attempt.key + '\\n')\n"
        "def check(attempt):\n    return True\n"
    )
    Path("loop.yaml").write_text(
        "name: kills\nobjective: Each once.\ntriggers: queue\nintake: queue.jsonl\n"
        "action: {python: 'work.py:act'}\ngates: {python: 'work.py:check'}\nbudget: {concurrency: 8}\n"
    )
    Path("effects").touch()
    loop, chance, killed = loops.load("loop.yaml"), random.Random(0), 0

    def has_work():
        states = loops.status(loop).items
        return not states or states.keys() & {"pending", "active"}

    while has_work():
        size = os.path.getsize("effects")
        with _serving() as server:
            while os.path.getsize("effects") == size and server.poll() is None and has_work():
                time.sleep(0.02)
            time.sleep(chance.uniform(0, longest))
            assert server.poll() is None
            server.kill()
        killed += 1
    effects = Counter(Path("effects").read_text().split())
    escalated = {concern.key for concern in loops.status("loop.yaml").concerns}
    passed = Counter(receipt.key for receipt in loops.receipts("loop.yaml") if receipt.verdict == "passed")
    assert set(effects.values()) == {1} == set(passed.values())
    assert passed.keys() | escalated == set(map(str, range(count)))
    assert passed.keys() <= effects.keys() and not passed.keys() & escalated
    return f"{count} items, {killed} kills: {len(passed)} done once, {len(escalated)} escalated, none twice"


def flat(count=1000):
    times, sizes = [], []

    def gate(attempt):
        times.append(time.process_time())
        if len(times) in (count // 5, count):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return True

    fields = {
        "triggers": {"every": "1m"},
        "action": lambda attempt: 1,
        "gates": gate,
        "exit": {"rounds": count},
    }
    tracemalloc.start()
    Exec(loops.serve(loops.define("flat", objective="Tick.", **fields)), backend=SimulatedBackend(0))
    tracemalloc.stop()
    spans = [after - before for before, after in pairwise(times)]
    early, late, growth = median(spans[100:300]), median(spans[-200:]), sizes[1] - sizes[0]
    assert late < early * 1.5 and growth < 200_000, (early, late, growth)
    return (
        f"CPU a round, traced: {early * 1e3:.1f} ms, then {late * 1e3:.1f} ms; heap {growth / 1024:+.0f} KiB"
    )


def idle(seconds=15):
    Path("queue.jsonl").touch()
    Path("loop.yaml").write_text(
        "name: idle\nobjective: Wait.\nintake: queue.jsonl\n"
        "action: {command: 'true'}\ngates: {command: 'true'}\n"
        "triggers: [queue, {cron: 0 0 1 1 *}, {webhook: {port: 0, secret_env: HOOK_SECRET}}]\n"
    )
    with _serving() as server:
        while loops.status("loop.yaml").last_round is None:
            time.sleep(0.1)
        time.sleep(1)
        before = _cpu_seconds(server.pid)
        time.sleep(seconds)
        share = (_cpu_seconds(server.pid) - before) / seconds
        server.send_signal(signal.SIGTERM)
    assert server.returncode == 0 and share < 0.005, share
    return f"{share:.3%} of a core, with a queue, a schedule and a webhook"


def _serving():
    env = {"PATH": os.defpath, "HOME": os.getcwd(), "HOOK_SECRET": "dummy"}
    argv = [sys.executable, "-m", "taktio", "loop", "serve", "loop.yaml"]
    return subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL)


def _cpu_seconds(pid):
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("year", "flat", "idle", "kills"):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            began = time.monotonic()
            print(f"{name}: {globals()[name]()} ({time.monotonic() - began:.0f} s)", flush=True)
