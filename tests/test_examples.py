import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.workflows.conftest import bench  # noqa: F401

ROOT = Path(__file__).parent.parent


def scrubbed(home):
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "TAKTIO_BACKEND") if name in os.environ}
    return kept | {"HOME": str(home), "PYDANTIC_AI_NO_BANNER": "1"}


def example(name, *arguments):
    return [sys.executable, str(ROOT / "examples" / name), *map(str, arguments)]


def output(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout


def test_the_audit(backend, tmp_path):
    (tmp_path / "long.txt").write_text("line\n" * 500)
    (tmp_path / "merged.txt").write_text("a\n<<<<<<< ours\n")
    assert "not a git repository" in output(example("audit.py", tmp_path))
    output(["git", "init", "-q"], cwd=tmp_path)
    report = output(example("audit.py", tmp_path))
    for finding in (
        "500 lines, last committed never",
        "merge conflict",
        "2 files, 2,515 bytes",
        "2 uncommitted",
    ):
        assert finding in report
    assert backend in report


def test_the_echo_server():
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(example("echo_server.py"), stdout=subprocess.PIPE, **interruptible) as server:
        try:
            with socket.create_connection(("127.0.0.1", int(server.stdout.readline().split()[-1]))) as client:
                client.sendall(b"hello")
                assert client.recv(5) == b"hello"
                server.send_signal(signal.SIGINT)
                assert (client.recv(1), server.wait()) == (b"", 0)
        finally:
            server.kill()


def test_the_custom_backend():
    assert output(example("custom_backend.py")) == "[4, 9, 16, None]\nbatches: [3]\nit conforms\n"


def test_the_foreign_runtime():
    assert output(example("foreign_runtime.py")).splitlines() == [
        "taktio under stateless: 11",
        "stateless under taktio: b'hello'",
        "advanced by a dispatcher: True b'canned'",
    ]
