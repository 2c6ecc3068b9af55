import subprocess

import pytest


@pytest.fixture
def sh(tmp_path, monkeypatch):
    """Runs a script in a new repository with one commit, which is also the current folder."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".gitconfig").write_text("[user]\nname = test\nemail = test@localhost\n")

    def sh(script):
        return subprocess.run(
            ["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True
        ).stdout.strip()

    sh("git init -q -b main; git commit -q --allow-empty -m First")
    return sh
