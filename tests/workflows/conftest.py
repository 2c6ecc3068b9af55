import io
import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from taktio import Exec, workflows
from taktio.cli import main


class Bench:
    """A project folder, in an environment that can reach no real agent and no real account."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.outside = root.parent
        self.monkeypatch = monkeypatch

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(content) if isinstance(content, str) else json.dumps(content))
        return path

    def script(self, *entries):
        """Each is an entry of a scenario, a (persona, content) pair, or the number that a judge picks."""

        def entry(each):
            if isinstance(each, int):
                return {
                    "persona": "conductor",
                    "content": "",
                    "structured_output": {"step": each, "reason": "r"},
                }
            if isinstance(each, tuple):
                persona, content, *more = each
                return {"persona": persona, "content": content, **(more[0] if more else {})}
            return each

        path = self.outside / "scenario.json"
        path.write_text(json.dumps([entry(each) for each in entries]))
        self.monkeypatch.setenv("TAKT_MOCK_SCENARIO", str(path))

    def workflow(self, *steps, name="w", **top):
        return self.write(f".takt/workflows/{name}.yaml", {"name": name, "steps": steps, **top})

    def program(self, name="w", **options):
        return workflows.run(name, **{"task": "demo task", "provider": "mock", **options})

    def run(self, name="w", **options):
        return Exec(self.program(name, **options))

    def prompts(self, persona=None):
        lines = map(json.loads, (self.outside / "prompts.jsonl").read_text().splitlines())
        return [line["prompt"] for line in lines if persona in (None, line["personaName"])]

    def events(self, result, kind):
        lines = map(json.loads, Path(result.folder, "log.jsonl").read_text().splitlines())
        return [line for line in lines if line["type"] == kind]

    def git(self, *arguments):
        done = subprocess.run(["git", *arguments], cwd=self.root, check=True, capture_output=True, text=True)
        return done.stdout.strip()

    def commit(self):
        if not (self.root / ".git").exists():
            self.git("init", "-q", "-b", "main")
        self.git("add", "-A")
        self.git("-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-qm", "x", "--allow-empty")

    @staticmethod
    def step(name, *routes, **fields):
        """`routes` are "condition>next". The persona has the step's name."""
        pairs = (route.rpartition(">") if ">" in route else (route, "", "") for route in routes)
        rules = [{"condition": condition} | ({"next": to} if to else {}) for condition, _, to in pairs]
        persona = {} if fields.keys() & {"parallel", "call"} else {"persona": name}
        return {"name": name, **persona, "rules": rules, **fields}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    for name in set(os.environ) - {"PATH", "TAKTIO_BACKEND", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for folder in ("home", "project"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("TAKT_MOCK_PROMPT_LOG", str(tmp_path / "prompts.jsonl"))
    for client in ("CLAUDE", "CODEX"):
        monkeypatch.setenv(f"TAKT_{client}_CLI_PATH", str(tmp_path / f"{client.lower()}-stand-in"))
    monkeypatch.chdir(tmp_path / "project")
    return Bench(tmp_path / "project", monkeypatch)


@pytest.fixture
def owner(bench, capsys):
    """A repository with a workflow `w` and a bare remote. `owner.type` runs a command, on the mock."""

    def type(*argv, stdin=""):
        bench.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        code = main(argv)
        bench.out, bench.err = capsys.readouterr()
        return code

    bench.type = type
    bench.monkeypatch.setenv("TAKT_PROVIDER", "mock")
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=True))
    bench.commit()
    bench.git("init", "-q", "--bare", "../remote.git")
    bench.git("remote", "add", "origin", str(bench.outside / "remote.git"))
    bench.gh = Hub(bench)
    return bench


class Hub:
    """A stand-in for gh, which answers from files and notes what it was asked."""

    SCRIPT = """\
        #!/bin/sh
        echo "$*" >> "$0.log"
        case "$*" in *--body-file*) cat >> "$0.log";; esac
        for answer in "$0.$1-$2-$3" "$0.$1-$2" "$0.$1"; do [ ! -e "$answer" ] || exec cat "$answer"; done
    """

    def __init__(self, bench):
        self.path = bench.write("../bin/gh", self.SCRIPT)
        self.path.chmod(0o755)
        bench.monkeypatch.setenv("PATH", f"{self.path.parent}{os.pathsep}{os.environ['PATH']}")

    def answers(self, command, value):
        text = value if isinstance(value, str) else json.dumps(value)
        Path(f"{self.path}.{command.replace(' ', '-')}").write_text(text)

    def log(self):
        return Path(f"{self.path}.log").read_text()


def writes(path, content="x"):
    return {"file_writes": [{"path": path, "content": content}]}
