import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taktio.cli import COMMANDS, main, terminal

OTHERS = ("workflows", "loops", "worker")  # Their own test files cover these.


@given(st.text(st.characters(max_codepoint=0xA0) | st.sampled_from("\u202e\u2066\u2028\ud800é")))
def test_safe_text_holds_nothing_that_a_terminal_obeys(text):
    assert all(character.isprintable() or character in "\t\n\xa0" for character in terminal.safe(text))
    assert terminal.one_line(text).isprintable()


def test_ordinary_text_is_left_alone():
    text = "naïve 日本語 עברית 👩‍💻 [bold]\n\tC:\\new"
    assert terminal.safe(text) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.0123, "12 ms"), (2.34, "2.3 s"), (61, "1 min 1 s"), (3599.9, "1 h"), (90_000, "1 d 1 h")],
)
def test_durations(seconds, text):
    assert terminal.duration(seconds) == text


def test_a_terminal_cuts_only_the_last_column(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.print_table(["run", "note"], [["a-long-run-id", "x" * 100]])
    assert capsys.readouterr().out.splitlines()[1] == f"a-long-run-id  {'x' * 24}…"


@pytest.mark.parametrize("command", [name for name, (module, _) in COMMANDS.items() if module not in OTHERS])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: taktio {command}")


def test_a_command_loads_only_what_it_uses(tmp_path):
    argv = [sys.executable, "-v", "-m", "taktio", "runs", "--json"]
    done = subprocess.run(
        argv, cwd=tmp_path, env=os.environ | {"TAKTIO_STORE": ""}, capture_output=True, text=True
    )
    loaded = {line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")}
    assert "taktio.cli.reading" in loaded
    assert not loaded & {
        "rich",
        "yaml",
        "opentelemetry",
        "taktio.http",
        "taktio.workflows",
        "taktio.cli.steering",
    }


def test_help_and_version_may_be_typed_as_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["help", "runs"])
    assert capsys.readouterr().out.startswith("usage: taktio runs")
    assert main(["version"]) == 0 and capsys.readouterr().out.startswith("taktio ")
