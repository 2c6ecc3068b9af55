"""What a confined command sees of the file system. The rule for the longest path that holds a file decides.

Whatever lies in a writable folder may have been put there by an earlier command. So a link there never
widens a rule, and the files that are read to find git's folders are themselves kept read-only.
"""

from __future__ import annotations

import fcntl
import os
import pwd
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

Access = Literal["write", "read", "hidden", "private"]  # A private folder starts empty, and is writable.

# In a home folder.
_CREDENTIALS = """
    .ssh .gnupg .netrc .git-credentials .password-store .pki .vault-token .pgpass .my.cnf .Xauthority
    .aws .azure .boto .s3cfg .oci .kube .docker .terraform.d .terraformrc .pulumi .databrickscfg .fly
    .npmrc .yarnrc.yml .pypirc .gem/credentials .cargo/credentials .cargo/credentials.toml
    .m2/settings.xml .gradle/gradle.properties .composer/auth.json .cache/huggingface/token
    .claude .claude.json .codex .gemini .cursor .copilot .takt/config.yaml
    .bash_history .zsh_history .python_history .psql_history .mozilla
    .local/share/keyrings .local/share/opencode
""".split()  # noqa: SIM905
# In its `.config`.
_SETTINGS = """
    gh hub glab-cli git/credentials gcloud doctl hcloud rclone sops op containers/auth.json helm
    pypoetry/auth.toml github-copilot opencode cursor anthropic google-chrome chromium BraveSoftware
""".split()  # noqa: SIM905
_NAMING_CREDENTIALS = """
    AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE GOOGLE_APPLICATION_CREDENTIALS CLOUDSDK_CONFIG
    AZURE_CONFIG_DIR KUBECONFIG DOCKER_CONFIG GH_CONFIG_DIR GNUPGHOME NETRC CLAUDE_CONFIG_DIR CODEX_HOME
""".split()  # noqa: SIM905
_PRIVATE = "/tmp", "/var/tmp", "/run", "/dev/shm"  # Other programs' sockets and secrets are here.
_STORE_ENDINGS = "", "-wal", "-shm", "-owners", "-loops"
_HOME = ".taktio"
_PATH_SETTING = r"""(?im)^[ \t]*(?:path|hookspath)[ \t]*=[ \t]*"?([^"\n]*?)"?[ \t\r]*$"""

_stores: set[str] = set()


def hide_store(path: str) -> None:
    """Keep a database, and the files beside it, from each command that this process confines from now on."""
    _stores.add(path)


class Mounts:
    """The rules for one command. The arguments are as for `Sandbox` and `confined`."""

    def __init__(
        self,
        workspace: str,
        env: Mapping[str, str],
        write: Sequence[str],
        read: Sequence[str],
        hide: Sequence[str],
        *,
        only_reads: bool = False,
    ) -> None:
        self._workspace = root = os.path.realpath(workspace)
        self.git_folders: list[str] = []  # Those of the workspace's repository, wherever they are.
        self._rules: dict[str, Access] = {"/": "read"}
        writable, readable = (
            [os.path.abspath(os.path.join(root, os.path.expanduser(path))) for path in paths]
            for paths in (write, read)
        )
        self._open_to_links = [root, *writable, *map(os.path.realpath, writable)]
        # From the weakest to the strongest, where two name the same path.
        self._restrict("private", *_PRIVATE)
        self._restrict("hidden", *_credentials())
        self._restrict("hidden", *(store + end for store in _present_stores() for end in _STORE_ENDINGS))
        self._restrict("hidden", *(f"{folder}/{_HOME}" for folder in _upwards(root)))
        self._rules[root] = "read" if only_reads else "write"
        self._grant("write", *writable)
        self._guard_repository()
        self._grant("read", *(path for path in readable if not self.can_write(path)))
        self._grant("write", *writable)
        self._show(os.path.abspath(workspace), "/etc/resolv.conf", *_installations(env))
        self._restrict("hidden", *(os.path.join(root, os.path.expanduser(path)) for path in hide))

    def access(self, path: str) -> Access:
        """What may be done with `path`, which holds no link."""
        while path not in self._rules:
            path = path.rpartition("/")[0] or "/"
        return self._rules[path]

    def can_write(self, path: str) -> bool:
        return self.access(os.path.realpath(path)) == "write"

    def paths(self, access: Access) -> list[str]:
        return [path for path, rule in self._rules.items() if rule == access and path != "/"]

    def wholly_hidden(self) -> list[str]:
        """For programs whose rules have no exceptions: a hidden folder that has one is given by entry."""
        shown = [f"{path}/" for path in self.paths("read") + self.paths("write")]

        def is_whole(path: str) -> bool:
            return not any(each.startswith(f"{path}/") for each in shown)

        hidden = self.paths("hidden")
        entries = [
            e.path for path in hidden if not is_whole(path) for e in os.scandir(path) if not e.is_symlink()
        ]
        return sorted(filter(is_whole, {*hidden, *entries}))

    def hide_sockets(self) -> None:
        """Hide the Unix sockets that are bound now: a read-only mount does not stop a connection."""
        for path in set(re.findall(r"(?m)^\S+(?: +\S+){6} (/.*)$", _text("/proc/net/unix"))):
            with suppress(OSError):
                if self.access(real := os.path.realpath(path)) == "read" and stat.S_ISSOCK(
                    os.stat(real).st_mode
                ):
                    self._rules[real] = "hidden"

    def options(self) -> list[str]:
        """The rules in bubblewrap's words, for a tree that starts read-only."""
        options, last = list[str](), list[str]()
        for path, access in sorted(self._rules.items())[1:]:
            around = self.access(os.path.dirname(path))
            if access == "write":
                options += "--dev-bind" if path.startswith("/dev/") else "--bind", path, path
            elif access == around or (access, around) == ("hidden", "private"):
                continue
            elif access == "read":
                options += "--ro-bind", path, path
            elif os.path.isdir(path):
                options += "--tmpfs", path
                last += ("--remount-ro", path) if access == "hidden" else ()
            else:
                options += "--ro-bind", os.devnull, path  # A device cannot be opened on such a mount.
        return options + last

    def _restrict(self, access: Access, *paths: str) -> None:
        for path in paths:
            if os.access(path, os.F_OK) and (real := os.path.realpath(path)) != "/":
                self._rules[real] = access

    def _grant(self, access: Access, *paths: str) -> None:
        for path in paths:
            real = os.path.realpath(path)
            planted = any(_is_below(path, each) and not _is_below(real, each) for each in self._open_to_links)
            if access == "write" and real == "/":
                raise ValueError("a sandbox cannot make all of / writable; list folders, or do without one")
            if access == "read" and self._rules.get(real) == "private":  # It must stay writable.
                self._show(*(entry.path for entry in os.scandir(real) if not entry.is_symlink()))
            elif os.access(real, os.F_OK) and not planted:
                self._rules[real] = access

    def _show(self, *paths: str) -> None:
        """Bring back, to be read, what is missing only because it lies in a private folder."""
        for path in paths:
            if path.startswith((*_PRIVATE, "/etc/")):
                real = os.path.realpath(path)
                if real not in self._rules and self.access(real) == "private":
                    self._grant("read", path)

    def _guard_repository(self) -> None:
        """git runs what its settings and hooks name, and it will be run outside the sandbox."""
        root = self._workspace
        self._freeze(f"{root}/.git")
        top = next((folder for folder in _upwards(root) if _is_repository(folder)), None)
        if top is None:
            return
        if top not in self._rules and self.access(top) != "write":
            self._rules[top] = "read"
        own = os.path.join(top, _text(f"{top}/.git").removeprefix("gitdir:").strip() or ".git")
        common = os.path.realpath(os.path.join(own, _text(f"{own}/commondir").strip()))
        self._show(os.path.dirname(common) if common.endswith("/.git") else common)
        self._restrict("hidden", f"{os.path.dirname(common)}/{_HOME}")
        self._freeze(common)
        self.git_folders = [os.path.realpath(own), common]
        for named in re.findall(_PATH_SETTING, _text(f"{common}/config") + _text(f"{own}/config.worktree")):
            for base in top, common:  # Hooks are found from the first, and included files from the second.
                self._freeze(os.path.join(base, os.path.expanduser(named).removesuffix("/_")))  # husky's
        self._guard_submodules(top)

    def _guard_submodules(self, top: str) -> None:
        self._freeze(f"{top}/.gitmodules")
        for name in re.findall(_PATH_SETTING, _text(f"{top}/.gitmodules")):
            folder = os.path.realpath(os.path.join(top, name))
            if _is_below(folder, top) and _is_repository(folder):
                self._freeze(f"{folder}/.git")
                self._guard_submodules(folder)
            else:
                self._freeze(folder)

    def _freeze(self, path: str) -> None:
        """Make it read-only. The folders above it become mounts, so that it cannot be renamed away."""
        if (
            os.access(path, os.F_OK)
            and self.can_write(path)
            and (real := os.path.realpath(path)) != self._workspace
        ):
            self._rules |= {folder: "write" for folder in _upwards(real) if self.access(folder) == "write"}
            self._rules[real] = "read"


@contextmanager
def reserved(workspace: str) -> Iterator[None]:
    """Keep a command from making `.git` or `.taktio`, by standing empty folders there to be mounted on.

    Commands share such a folder by a lock, and the last removes it. git takes no notice of an empty one.
    """
    with ExitStack() as stack:
        for name in ".git", _HOME:
            while not _reserve(os.path.join(workspace, name), stack):
                pass
        yield


def _reserve(path: str, stack: ExitStack) -> bool:
    """False if another command removed the folder just then."""
    with suppress(OSError):  # It is there, or the command could not make it either.
        os.mkdir(path, 0o777 | stat.S_ISVTX)
    try:
        if not os.lstat(path).st_mode & stat.S_ISVTX:  # The sticky bit marks it as ours.
            return True
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return not os.access(os.path.dirname(path), os.W_OK)
    stack.callback(_release, path, fd)
    fcntl.flock(fd, fcntl.LOCK_SH)
    return os.fstat(fd).st_nlink > 0


def _release(path: str, fd: int) -> None:
    with suppress(OSError):  # Another command still needs it, or it has been put to real use.
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(fd).st_nlink:
            os.rmdir(path)
    os.close(fd)


def _present_stores() -> list[str]:
    """Those that were deleted are forgotten, or a process that makes many would slow down."""
    _stores.difference_update([path for path in list(_stores) if not os.access(path, os.F_OK)])
    return list(_stores)


def _credentials() -> Iterator[str]:
    homes = {os.path.expanduser("~")}
    with suppress(KeyError):
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)  # ssh goes by this one.
    for home in homes:
        yield from (f"{home}/{name}" for name in _CREDENTIALS)
    for folder in filter(None, {os.environ.get("XDG_CONFIG_HOME"), *(f"{home}/.config" for home in homes)}):
        yield from (f"{folder}/{name}" for name in _SETTINGS)
    for name in _NAMING_CREDENTIALS:
        yield from filter(None, os.environ.get(name, "").split(os.pathsep))


def _installations(env: Mapping[str, str]) -> Iterator[str]:
    """The folders on PATH, each with the virtual environment or the `node_modules` that it is part of."""
    for folder in env.get("PATH", "").split(os.pathsep):
        if folder.startswith(_PRIVATE):
            above = os.path.dirname(folder.rstrip("/"))
            yield above if above.endswith("node_modules") or os.path.exists(f"{above}/pyvenv.cfg") else folder


def _is_repository(folder: str) -> bool:
    return os.path.isfile(f"{folder}/.git") or os.path.exists(f"{folder}/.git/HEAD")


def _is_below(path: str, folder: str) -> bool:
    return path.startswith(f"{folder}/")


def _upwards(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read())
