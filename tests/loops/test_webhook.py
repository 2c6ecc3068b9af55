import hmac
import socket
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest

from taktio import Exec, loops, ops, race

SECRET = b"dummy-secret"


@pytest.fixture
def visit(make, monkeypatch, hear):
    """Serves a loop while `visitor(loop, post, port)` runs on a thread."""
    monkeypatch.setenv("HOOK", SECRET.decode())

    def visit(visitor, intake=None, **hook):
        loop = make(intake=intake, triggers={"webhook": {"port": 0, "secret_env": "HOOK", **hook}})

        def call():
            port = int(hear(r"listening on http://127\.0\.0\.1:(\d+)")[1])
            visitor(loop, partial(post, port), port)

        Exec(race(loops.serve(loop), ops.Call(call)))

    return visit


def post(port, body, secret=SECRET, path="/", method="POST", **headers):
    headers = {f"X-GitHub-{name}": value for name, value in headers.items()}
    headers["X-Hub-Signature-256"] = "sha256=" + hmac.new(secret, body, "sha256").hexdigest()
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers)
        return connection.getresponse().status


def test_an_event_is_stored_before_the_answer_and_done_once(visit, hear):
    def visitor(loop, post, port):
        loops.pause(loop)
        assert post(b'{"n": 1}', delivery="a") == 202
        assert loops.status(loop).items == {"pending": 1}
        assert post(b'{"n": 1}', delivery="a") == 200
        assert post(urlencode({"payload": '{"n": 2}'}).encode()) == 202
        loops.resume(loop)
        assert hear("passed") and hear("passed") and loops.status(loop).items == {"done": 2}
        assert [receipt.input for receipt in loops.receipts(loop)] == [{"n": 1}, {"n": 2}]

    visit(visitor)


def test_an_event_wakes_a_loop_that_has_an_intake(visit, hear):
    def visitor(loop, post, port):
        assert post(b"{}") == 202
        assert hear("passed") and hear("passed") and loops.status(loop).items == {"done": 2}

    visit(visitor, intake=lambda: [{"id": 1}, {"id": 2}])


@pytest.mark.slow
def test_what_is_refused_is_not_stored(visit):
    def visitor(loop, post, port):
        assert post(b"{}", secret=b"wrong") == 401
        assert post(b"{}", path="/other") == 404
        assert post(b"{}", method="PUT") == 405
        assert post(b" " * 200_000) == 413
        assert post(b"{}", event="star") == 200
        assert post(b"[", event="push") == 400
        assert post(b"{}", event="push") == 429
        for sent, status in (
            (b"nonsense\r\n", b"400"),
            (b"POST / HT", b"408"),
            (b"POST /" + b"a" * 40_000, b"431"),
        ):
            with socket.create_connection(("127.0.0.1", port)) as peer:
                peer.sendall(sent)
                assert peer.recv(12).endswith(status)
        assert loops.status(loop).items == {}

    visit(visitor, max_bytes=1000, per_minute=2, timeout=1, events="push")


def test_a_round_by_hand_makes_up_no_event(make):
    loop = make(intake=None, triggers={"webhook": {"port": 0, "secret_env": "HOOK"}})
    assert Exec(loops.run(loop, dry_run=True)).planned == {} and Exec(loops.run(loop)).new == 0


def test_it_does_not_start_without_its_secret(make):
    with pytest.raises(loops.LoopError, match="UNSET_HOOK"):
        Exec(loops.serve(make(triggers={"webhook": {"port": 0, "secret_env": "UNSET_HOOK"}})))
