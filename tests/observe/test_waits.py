import asyncio
import io
import signal
import socket
import subprocess
import sys

import taktio
from taktio import observe, ops
from taktio.agents import Ask, Mock


def report():
    observe.dump(file := io.StringIO())
    return file.getvalue()


def entry(text, function):
    (found,) = [part for part in text.split("\n\n") if f"in {function}\n" in part]
    return found


def test_each_wait_comes_with_the_users_frames(host):
    near, far = socket.socketpair()
    lock, started = taktio.Lock(), []

    async def chunks():
        yield await ops.Recv(near, 10)

    async def listen():
        started.append(1)
        await anext(chunks())

    async def think():
        started.append(1)
        await Ask(Mock(lambda _: ops.Sleep(60), model="m"), "private")

    async def queue_up():
        started.append(1)
        async with lock:
            pass

    async def main():
        async with lock, taktio.TaskGroup() as group:
            for program in (listen, think, queue_up, queue_up, queue_up):
                group.create_task(program())
            while len(started) < 5:
                await ops.Nop()
            text = report()
            group.cancel()
        return text

    with near, far:
        text = host(main())
    assert entry(text, "listen") == entry(text, "chunks")
    assert entry(text, "listen").startswith("1 program waiting on Recv\n")
    assert "yield await ops.Recv(near, 10)" in text
    assert entry(text, "think").startswith("1 program waiting on chat m > Sleep 60.0\n")
    assert entry(text, "queue_up").startswith("3 programs waiting on Lock\n")
    assert taktio.__path__[0] not in text


def test_a_wait_on_asyncio_itself_is_named():
    async def starve():
        await asyncio.Queue().get()

    async def main():
        task = asyncio.create_task(starve())
        await asyncio.sleep(0)
        text = report()
        task.cancel()
        return text

    assert entry(asyncio.run(main()), "starve").startswith("1 program waiting on asyncio's Queue.get\n")


def test_a_signal_makes_an_idle_process_dump(tmp_path):
    (script := tmp_path / "stuck.py").write_text(
        "from taktio import Exec, gather, observe, ops\n"
        "async def main():\n"
        "    await ops.Read(0, 1)\n"
        "observe.dump_on()\n"
        "Exec(gather(main(), ops.Write(1, b'waiting\\n')))\n"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, script], text=True, **pipes) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGUSR1)
        assert "1 program waiting on Read\n" in iter(process.stderr.readline, "")
        assert process.stderr.readline().endswith('stuck.py", line 3, in main\n')
        process.stdin.close()
        assert process.wait() == 0
