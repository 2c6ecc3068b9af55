"""GitHub on a Unix socket, over local bare repositories, with a stand-in `gh` or the real one in front.

The same tests run with both, which is what holds the stand-in to the real program's flags and output.
"""

import argparse
import json
import marshal
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from itertools import count
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qs, urlsplit

STAND_IN = """
import marshal, sys, _socket
peer = _socket.socket(_socket.AF_UNIX)
peer.connect({socket!r})
body = marshal.dumps((sys.argv[1:], sys.stdin.read()))
peer.sendall(b"PUT / HTTP/1.0\\r\\nContent-Length: %d\\r\\n\\r\\n%b" % (len(body), body))
head, _, body = b"".join(iter(lambda: peer.recv(65536), b"")).partition(b"\\r\\n\\r\\n")
sys.stdout.buffer.write(body)
sys.exit(head[9:10] != b"2" and "gh: HTTP " + head[9:12].decode())
"""


def git(*words):
    return subprocess.run(
        ["git", *map(str, words)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


class GitHub:
    """`acme/app`, and its fork `guest/app`. A head's checks fail while its file `state` says "red"."""

    def __init__(self, top):
        self.top, self.pulls, self.opened, self.ids = top, {}, [], count(1)
        self.is_down = False  # For new comments.
        github = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.read_body()
                if self.command == "PUT":
                    status, value = github.command(*marshal.loads(body))
                else:
                    status, value = github.api(self.command, self.path, body)
                data = (value if isinstance(value, str) else json.dumps(value)).encode()
                self.send_response(status)
                self.send_header(
                    "Content-Type", "text/plain" if isinstance(value, str) else "application/json"
                )
                self.end_headers()
                self.wfile.write(data)

            def read_body(self):
                if "Transfer-Encoding" not in self.headers:
                    return self.rfile.read(int(self.headers.get("Content-Length", 0)))
                sizes = iter(lambda: int(self.rfile.readline(), 16), 0)
                body = b"".join(self.rfile.read(size + 2)[:-2] for size in sizes)
                self.rfile.readline()
                return body

            do_GET = do_POST = do_PUT = answer

            def log_message(self, *_):
                pass

        ThreadingUnixStreamServer.request_queue_size = 64
        self.server = ThreadingUnixStreamServer(str(top / "github"), Handler)
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def install_stand_in(self, folder):
        path = Path(folder, "gh")
        path.write_text(f"#!{sys.executable} -IS{STAND_IN.format(socket=str(self.top / 'github'))}")
        path.chmod(0o755)

    def add_pull(self, state, *, owner="acme", **fields):
        number = len(self.pulls) + 1
        self.pulls[number] = {"owner": owner, "remarks": {"issues": [], "pulls": [], "reviews": []}, **fields}
        git("switch", "-q", "--detach", "main")
        self.push(number, state)
        return number

    def push(self, number, state):
        """A commit by the pull request's author, on top of what is checked out."""
        Path("state").write_text(state)
        git("commit", "-qam", state, "--allow-empty")
        git("push", "-q", self.path(self.pulls[number]["owner"]), f"+HEAD:refs/heads/topic-{number}")
        git("switch", "-q", "main")

    def comment(self, number, body, *, kind="issues", by="maintainer", association="MEMBER", **more):
        remark = {"id": next(self.ids), "user": {"login": by, "type": "User"}, "body": body, **more}
        self.pulls[number]["remarks"][kind].append(remark | {"author_association": association})

    def replies(self, number):
        return [
            each["body"]
            for each in self.pulls[number]["remarks"]["issues"]
            if each["user"]["login"] == "loop"
        ]

    def path(self, owner):
        return self.top / owner / "app.git"

    def head(self, number):
        return (self.path(self.pulls[number]["owner"]) / f"refs/heads/topic-{number}").read_text().strip()

    def show(self, number, name="state"):
        return git("-C", self.path(self.pulls[number]["owner"]), "show", f"topic-{number}:{name}")

    def repository(self, owner):
        where = str(self.path(owner))
        return {
            "full_name": f"{owner}/app",
            "clone_url": where,
            "ssh_url": where,
            "permissions": {"push": False},
        }

    def pull(self, number):
        pull = self.pulls[number]
        return {
            "number": number,
            "state": "open",
            "title": "A change",
            "body": None,
            "html_url": f"http://github.localhost/acme/app/pull/{number}",
            "user": {"login": "author", "type": "User"},
            "head": {
                "ref": f"topic-{number}",
                "sha": self.head(number),
                "repo": self.repository(pull["owner"]),
            },
            "base": {"ref": "main", "sha": "0" * 40, "repo": self.repository("acme")},
        } | {name: value for name, value in pull.items() if name not in ("owner", "remarks")}

    def api(self, method, address, body):
        url = urlsplit(address)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}

        def page(values):
            size = min(int(query.get("per_page", 30)), 100)
            return values[(int(query.get("page", 1)) - 1) * size :][:size]

        match method, url.path.strip("/").split("/"):
            case "GET", ["repos", owner, "app"]:
                return 200, self.repository(owner)
            case "GET", ["repos", "acme", "app", "pulls"]:
                pulls = [each for each in map(self.pull, self.pulls) if each["state"] == query["state"]]
                return 200, [
                    {k: v for k, v in each.items() if k != "maintainer_can_modify"} for each in page(pulls)
                ]
            case "GET", ["repos", "acme", "app", "pulls", number]:
                source = self.path(self.pulls[int(number)]["owner"])
                git(
                    "-C", self.path("acme"), "fetch", "-q", source, f"+topic-{number}:refs/pull/{number}/head"
                )
                return 200, self.pull(int(number))
            case "GET", ["repos", "acme", "app", kind, number, ("comments" | "reviews") as last]:
                return 200, page(self.pulls[int(number)]["remarks"][kind if last == "comments" else last])
            case "POST", ["repos", "acme", "app", "issues", number, "comments"] if not self.is_down:
                self.comment(int(number), json.loads(body)["body"], by="loop")
                return 201, {}
            case "GET", ["repos", "acme", "app", "commits", sha, "check-runs"]:
                is_red = self.show(next(n for n in self.pulls if self.head(n) == sha)).startswith("red")
                run = {"id": 7, "name": "tests", "app": {"slug": "github-actions"}, "output": {"title": None}}
                runs = [run | {"conclusion": "success"}] * 100 + [run | {"conclusion": "failure"}] * is_red
                return 200, {"total_count": len(runs), "check_runs": page(runs)}
            case "GET", ["repos", "acme", "app", "commits", _, "status"]:
                return 200, {"state": "pending", "statuses": []}
            case "GET", ["repos", "acme", "app", "actions", "jobs", "7", "logs"]:
                return 200, "expected green\n"
            case "POST", ["graphql"]:
                return 200, {"data": self.graphql(**json.loads(body))}
        return 404, {"message": "Not Found"}

    def graphql(self, query, variables=None):
        if "createPullRequest" in query:
            given = variables["input"]
            url = self.open(
                given["headRefName"], given["baseRefName"], given["title"], given["body"], given["draft"]
            )
            return {"createPullRequest": {"pullRequest": {"id": "P", "url": url}}}
        if "pullRequests(" in query:
            nodes = self.find(variables.get("headBranch") or variables["headRefName"])
            return {"repository": {"pullRequests": {"nodes": nodes, "totalCount": len(nodes)}}}
        repository = {"id": "R", "name": "app", "owner": {"login": "acme"}, "viewerPermission": "WRITE"}
        repository["defaultBranchRef"] = {"name": "main"}
        return {re.search(r"repo_\d+|repository", query)[0]: repository}

    def open(self, head, base, title, body, draft):
        url = f"http://github.localhost/acme/app/pull/{len(self.opened) + 1}"
        self.opened.append(
            {"head": head, "base": base, "title": title, "body": body, "draft": draft, "url": url}
        )
        return url

    def find(self, head):
        return [
            {"url": each["url"], "isCrossRepository": False} for each in self.opened if each["head"] == head
        ]

    def command(self, argv, text):
        """What the stand-in does. A flag that is not listed here is refused."""
        parser = argparse.ArgumentParser(exit_on_error=False, allow_abbrev=False)
        parser.add_argument("words", nargs=2)
        for flag in "method", "input", "head", "base", "title", "body-file", "json":
            parser.add_argument(f"--{flag}")
        parser.add_argument("--draft", action="store_true")
        given, unknown = parser.parse_known_args(argv)
        match [*given.words, *unknown]:
            case ["api", path]:
                path = path.replace("{owner}", "acme").replace("{repo}", "app")
                return self.api(given.method or "GET", path, text if given.input == "-" else "")
            case ["pr", "list"]:
                return 200, [
                    {name: each[name] for name in given.json.split(",")} for each in self.find(given.head)
                ]
            case ["pr", "create"] if given.body_file == "-":
                return 200, self.open(given.head, given.base or "main", given.title, text, given.draft) + "\n"
        return 400, "unknown command or flag"
