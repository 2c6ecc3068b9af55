import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from taktio import Exec, loops
from taktio.loops.intake import observe
from taktio.loops.notices import sign

ITEMS = {"1": {"id": "1", "name": "Zoë, Dr"}, "2": {"id": "2", "name": "Al"}}


def read(make, name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    loop = make(intake=name)
    harvest = Exec(observe(loop, loop.intake))
    return {key: json.loads(data) for key, data in harvest.items.items()}, harvest.problems


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffid,name\r\n1,"Zoë, Dr"\r\n\r\n2,Al'),
        ("a.csv", "Our queue\n\n ID ;name;\n1;Zoë, Dr;\n;;\n ID ;name;\n2; Al;\n"),
        ("a.tsv", "id\tNAME\r1\tZoë, Dr\r2\tAl\r"),
        ("a.jsonl", '\ufeff{"id":"1","name":"Zoë, Dr"}\r\n\r\n{"id":"2","name":"Al"}'),
        ("a.json", json.dumps(list(ITEMS.values()), indent=2)),
    ],
)
def test_files_as_people_save_them(make, name, content):
    assert read(make, name, content) == (ITEMS, [])


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", b'id,name\n1,a\n3,"open\n4,too,many\n,x\n5,\xe9\n1,other\n2,b\n', [3, 4, 5, 6, 7]),
        ("a.csv", b"id,name\n1,a\n3,b\0c\n4\0,d\n2,b\n", [3, 4]),
        ("a.jsonl", b'{"id":1}\n{"id":"1\\u0000"}\n{"id":"a\\nb"}\n{"id":2}', [2, 3]),
        (
            "a.jsonl",
            b'{"id":1}\n{"id":\n7\n{"no":1}\n{"id":"\xe9"}\n' + b"[" * 9999 + b'\n{"id":2.0}',
            [2, 3, 4, 5, 6],
        ),
    ],
    ids=["csv", "csv-nul", "jsonl-control", "jsonl"],
)
def test_a_bad_row_is_reported_by_line_and_blocks_no_other(make, name, content, lines):
    items, problems = read(make, name, content)
    assert list(items) == ["1", "2"]
    assert [problem.split(", ")[1].partition(":")[0] for problem in problems] == [f"line {n}" for n in lines]


def test_a_stray_byte_in_a_json_list_is_found_by_line(make):
    Path("a.json").write_bytes(b'[\n{"id": 1},\n{"id": "\xe9"},\n{"id": 3}\n]\n')
    assert "line 3: it is not UTF-8" in Exec(loops.run(make(intake="a.json"))).problems[0]


def test_a_commands_list_is_done_once_across_runs(make):
    loop = make(intake={"command": """echo '[{"number": 7}, {"number": 8}]'""", "key": "number"})
    assert [Exec(loops.run(loop)).done for _ in range(2)] == [2, 0]


def test_keys_of_several_fields_do_not_run_together(make):
    rows = [{"a": "x", "b": "y%20z"}, {"a": "x", "b": "y z"}, {"a": "x y", "b": "z"}]
    loop = make(intake={"python": lambda: [rows.pop()], "key": ["a", "b"]})
    assert [Exec(loops.run(loop)).done for _ in range(3)] == [1, 1, 1]


def test_an_unreadable_source_is_escalated_once(make):
    notices = []
    loop = make(intake={"command": "echo no token >&2; exit 4"}, escalation=notices.append)
    assert all(Exec(loops.run(loop)).intake_failed for _ in range(2))
    assert len(notices) == 1 and "no token" in notices[0]["evidence"]


@pytest.mark.parametrize("address", ["webhook", "webhook_env"])
def test_http_pages_in_and_a_signed_escalation_out(make, monkeypatch, address):
    posts = []

    class Service(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == "Bearer dummy-secret" else 401)
            if self.path == "/1":
                self.send_header("Link", '</0>; title="a, b; rel=next"; rel=next-archive')
                self.send_header("Link", '</2>; type="application/json"; REL = "last Next"')
            self.end_headers()
            self.wfile.write(json.dumps({"found": [{"id": self.path}]}).encode())

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            posts.append(
                (self.headers["X-Hub-Signature-256"] == sign("dummy-secret", body), json.loads(body)["key"])
            )
            self.send_response(204)
            self.end_headers()

    monkeypatch.setenv("PASS", "dummy-secret")
    with HTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/1"
        monkeypatch.setenv("CHAT", f"{url}/dummy-token")
        loop = make(
            intake={"http": url, "items": "found", "token_env": "PASS"},
            gates=lambda attempt: attempt.key == "/1",
            escalation={address: url if address == "webhook" else "CHAT", "secret_env": "PASS"},
        )
        assert Exec(loops.run(loop)).done == 1
        server.shutdown()
    assert posts == [(True, "/2")]
