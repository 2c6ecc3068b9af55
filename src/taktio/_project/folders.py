"""Finding a project, its repository and its settings, and naming what taktio keeps there."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

HOME = ".taktio"


def repository_root(directory: str) -> str | None:
    """The top of the git working tree that holds `directory`, with links resolved."""
    folder = os.path.realpath(directory)
    while not (os.path.exists(f"{folder}/.git/HEAD") or os.path.isfile(f"{folder}/.git")):
        folder, name = os.path.split(folder)
        if not name:
            return None
    return folder


def find_project(directory: str) -> str:
    """The nearest folder that has a `.takt/`, from `directory` up to its repository's top.

    With none, it is that top. Outside a repository it is `directory`: what lies above may be anyone's.
    """
    if (root := repository_root(directory)) is None:
        return directory
    folder, user = Path(directory).resolve(), user_folder().resolve()
    while str(folder) != root and not ((folder / ".takt").is_dir() and folder / ".takt" != user):
        folder = folder.parent
    return directory if folder == Path(directory).resolve() else str(folder)


def user_folder(env: Mapping[str, str] = os.environ) -> Path:
    """Where the settings that apply to all of a user's projects are."""
    named = env.get("TAKT_CONFIG_DIR") or os.path.join(env.get("HOME", "~"), ".takt")
    return Path(os.path.abspath(os.path.expanduser(named)))


def mock_logs() -> tuple[str | None, str | None]:
    """The files in which the mock provider logs its calls and its prompts."""
    return os.environ.get("TAKT_MOCK_CALL_LOG"), os.environ.get("TAKT_MOCK_PROMPT_LOG")


def safe_name(text: str, length: int = 40) -> str:
    """Any text, as a part of a file's or a branch's name."""
    return "-".join(re.findall(r"[^\W_]+", text[:400].lower()))[:length].rstrip("-")


def make_home(directory: str) -> Path:
    """The `.taktio` folder, which git is told to ignore."""
    home = Path(directory, HOME)
    if not (home / ".gitignore").exists():
        home.mkdir(exist_ok=True)
        (home / ".gitignore").write_text("*\n")
    return home


def write_private(path: Path, content: bytes) -> None:
    """Replace a file whole or not at all. Only its owner may read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.touch(0o600)
    draft.write_bytes(content)
    draft.replace(path)
