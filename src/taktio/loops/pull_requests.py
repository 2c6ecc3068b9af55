"""Pull requests as a loop's work, and as the way to publish it. GitHub is reached through `gh`.

What has been dealt with is kept on GitHub itself, in a marker that ends each of the loop's comments. So a
step that is repeated after a crash sees what it has done, and two machines agree.
"""

from __future__ import annotations

import re
from contextlib import suppress
from hashlib import sha256
from itertools import count
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from taktio import Semaphore, gather
from taktio._guard import redact
from taktio._project import GitError, gh_json, git, git_agrees, open_pull_request, output
from taktio.loops.commands import clip, fenced
from taktio.loops.definition import Loop, PullRequestFilter, PullRequestOptions
from taktio.loops.records import AttemptInput, AttemptResult, BadRow, WorkFailed, as_text

T = TypeVar("T")

_PAGE = 100
_AT_ONCE = 8
_COMMENTS_MAX = 40  # In one item. The rest make the next.
_FAILED = {"failure", "timed_out", "startup_failure", "error"}
_INSIDERS = {"OWNER", "MEMBER", "COLLABORATOR"}
_MARKER = re.compile(r"\n<!-- taktio (\{[^\n]*\}) -->\s*\Z")
# `gh` answers for HTTPS remotes if git has no credentials of its own, as on a CI machine.
_SIGNED_IN = "-c", "credential.helper=!gh auth git-credential"


class _User(Struct):
    login: str
    type: str = "User"


class _Repository(Struct):
    full_name: str
    clone_url: str
    ssh_url: str
    permissions: dict[str, bool] = {}


class _End(Struct):
    ref: str
    sha: str
    repo: _Repository | None  # None once a fork is deleted.


class _Pull(Struct):
    number: int
    state: str
    title: str
    html_url: str
    head: _End
    base: _End
    user: _User | None = None
    body: str | None = None
    draft: bool = False
    labels: list[dict[str, Any]] = []
    maintainer_can_modify: bool = False  # A list leaves it out.

    @property
    def is_fork(self) -> bool:
        return not (
            self.head.repo and self.base.repo and self.head.repo.full_name == self.base.repo.full_name
        )


class _Remark(Struct):
    """A comment on the pull request, a review, or a comment on a line."""

    id: int
    author_association: str = "NONE"
    user: _User | None = None
    body: str | None = None
    state: str | None = None
    path: str | None = None
    line: int | None = None
    diff_hunk: str | None = None


class _Marker(Struct):
    key: str
    answered: list[str]
    pushed: str | None
    streak: int  # Pushes in a row that only failing checks have caused.


class PullRequests:
    """The pull requests of the repository that a loop watches."""

    def __init__(self, loop: Loop, wanted: PullRequestFilter) -> None:
        self._loop, self._wanted = loop, wanted
        self._repo = f"repos/{wanted.repo or '{owner}/{repo}'}"

    async def rows(self) -> list[tuple[str, Any]]:
        """An item for each that needs work. One that cannot be read costs only itself."""
        turns = Semaphore(_AT_ONCE)

        async def row(pull: _Pull) -> tuple[str, Any]:
            try:
                async with turns:
                    return f"#{pull.number}", await self._item(pull)
            except (GitError, BadRow) as error:
                return f"#{pull.number}", BadRow(str(error))

        pulls = await self._pages("pulls?state=open&sort=created&direction=asc&", _Pull)
        return [each for each in await gather(*map(row, filter(self._is_wanted, pulls))) if each[1]]

    async def objection(self, item: dict[str, Any]) -> str | None:
        """Why an item no longer stands, if it does not."""
        return await self._objection(await self._pull(item), item)

    async def fetch(self, item: dict[str, Any]) -> None:
        """Bring the head's commit here. A fork's too is in the base repository, under `refs/pull`."""
        remote = await self._remote((await self._pull(item)).base)
        ref = f"refs/pull/{item['number']}/head"
        await git(self._loop.directory, *_SIGNED_IN, "fetch", "--quiet", "--no-tags", "--", remote, ref)

    async def logs(self, item: dict[str, Any]) -> dict[str, str]:
        """The ends of the logs of the first failed Actions jobs, where they are still to be had."""
        found = {}
        for check in [each for each in item["failing_checks"] if each.get("job")][:5]:
            with suppress(GitError):
                argv = ["gh", "api", f"{self._repo}/actions/jobs/{check['job']}/logs"]
                found[check["name"]] = redact(await output(argv, self._loop.directory))[-8000:]
        return found

    async def update(self, item: dict[str, Any], work: AttemptResult) -> tuple[bool, str]:
        """Push the work and comment, unless the item no longer stands. Says whether it did, and the rest."""
        pull, directory = await self._pull(item), self._loop.directory
        markers = _markers(await self._pages(f"issues/{pull.number}/comments?", _Remark), pull)
        if any(marker.key == item["id"] for marker in markers):
            return True, f"it was published already: {pull.html_url}"
        commit = work.branch and await git(directory, "rev-parse", f"refs/heads/{work.branch}")
        is_pushed = bool(commit) and await self._has(pull, item, commit or "")
        if not is_pushed and (objection := await self._objection(pull, item)):
            return False, objection
        if commit and not is_pushed and await self._may_push(pull):
            target = f"{commit}:refs/heads/{pull.head.ref}"
            await git(directory, *_SIGNED_IN, "push", "--quiet", "--", await self._remote(pull.head), target)
            is_pushed = True
        if is_pushed:
            said, patch = f"Pushed {commit}.", []
        elif commit:
            said = "This branch does not accept pushes from maintainers, so the change is given as a patch."
            patch = [fenced(redact(work.diff), "diff")]
        else:
            said, patch = "Nothing was changed.", []
        streak = 0 if item["comments"] else _streak(markers, item["head"]) + 1
        answered = [comment["id"] for comment in item["comments"]]
        marker = msgspec.json.encode(_Marker(item["id"], answered, commit if is_pushed else None, streak))
        body = "\n\n".join([said, _report(work), *patch, f"<!-- taktio {marker.decode()} -->"])
        path, given = f"{self._repo}/issues/{pull.number}/comments", msgspec.json.encode({"body": body})
        await output(["gh", "api", path, "--method=POST", "--input=-"], directory, given.decode())
        return True, f"{said} The branch is {pull.head.ref}, of {pull.html_url}"

    def _is_wanted(self, pull: _Pull) -> bool:
        wanted, author = self._wanted, pull.user.login.casefold() if pull.user else ""
        labels = {label["name"].casefold() for label in pull.labels}
        return bool(
            (wanted.drafts or not pull.draft)
            and (wanted.forks or not pull.is_fork)
            and (not wanted.authors or author in map(str.casefold, wanted.authors))
            and labels.issuperset(map(str.casefold, wanted.labels))
        )

    async def _item(self, pull: _Pull) -> dict[str, Any] | None:
        checks, (comments, markers) = await self._failing_checks(pull), await self._new_comments(pull)
        if not comments and not checks:
            return None
        if not comments and (streak := _streak(markers, pull.head.sha)) >= self._wanted.pushes:
            raise BadRow(f"its checks still fail after {streak} pushes in a row; push a fix, or comment")
        asked = sha256(" ".join(comment["id"] for comment in comments).encode()).hexdigest()[:6]
        return {
            "id": f"{pull.number}@{pull.head.sha[:10]}{f'+{asked}' if comments else ''}",
            "number": pull.number,
            "url": pull.html_url,
            "title": pull.title,
            "body": clip(pull.body or ""),
            "author": pull.user and pull.user.login,
            "branch": pull.head.ref,
            "base": pull.base.ref,
            "head": pull.head.sha,
            "fork": pull.is_fork,
            "failing_checks": checks[:50],
            "comments": comments,
        }

    async def _failing_checks(self, pull: _Pull) -> list[dict[str, Any]]:
        """Apps report check runs, and older services report statuses. Each is its latest."""
        commit, found = f"commits/{pull.head.sha}", []
        for run in await self._pages(f"{commit}/check-runs?", dict[str, Any], "check_runs"):
            if run.get("conclusion") in _FAILED:
                said = filter(None, map((run.get("output") or {}).get, ("title", "summary", "text")))
                job = run["id"] if (run.get("app") or {}).get("slug") == "github-actions" else None
                said_text = clip("\n".join(said), 2000)
                found.append({"name": run["name"], "url": run.get("html_url"), "said": said_text, "job": job})
        for status in await self._pages(f"{commit}/status?", dict[str, Any], "statuses"):
            if status["state"] in _FAILED:
                url, description = status.get("target_url"), status.get("description")
                found.append({"name": status["context"], "url": url, "said": description})
        return found

    async def _new_comments(self, pull: _Pull) -> tuple[list[dict[str, Any]], list[_Marker]]:
        """Anyone can comment on a public repository, so only those with a say in the change give work."""
        number = pull.number
        paths = {
            "c": f"issues/{number}/comments?",
            "r": f"pulls/{number}/reviews?",
            "l": f"pulls/{number}/comments?",
        }
        remarks = {kind: await self._pages(path, _Remark) for kind, path in paths.items()}
        markers = _markers(remarks["c"], pull)
        answered = {id for marker in markers for id in marker.answered}
        listed = {login.casefold() for login in self._wanted.commenters}
        comments = [
            {"id": id, "author": each.user.login, "body": clip(each.body, 4000)}
            | (
                {"path": each.path, "line": each.line, "code": (each.diff_hunk or "")[-1000:]}
                if each.path
                else {}
            )
            for kind, found in remarks.items()
            for each in found
            if each.user
            and each.body
            and (id := f"{kind}{each.id}") not in answered
            and each.state not in ("APPROVED", "DISMISSED", "PENDING")
            and not _MARKER.search(each.body)
            and (_has_a_say(each, pull) or each.user.login.casefold() in listed)
        ]
        return comments[:_COMMENTS_MAX], markers

    async def _objection(self, pull: _Pull, item: dict[str, Any]) -> str | None:
        if pull.state != "open":
            return "the pull request is closed"
        if pull.head.sha != item["head"]:
            return f"the pull request has moved on to {pull.head.sha[:10]}"
        if not self._is_wanted(pull):
            return "the pull request is no longer among those that the loop takes"
        open_ids = {comment["id"] for comment in (await self._new_comments(pull))[0]}
        is_answered = open_ids.isdisjoint(each["id"] for each in item["comments"])
        if is_answered and not await self._failing_checks(pull):
            return "no check fails any more, and none of its comments is left to answer"
        return None

    async def _has(self, pull: _Pull, item: dict[str, Any], commit: str) -> bool:
        """Whether an earlier try has pushed `commit`. Others may have pushed on top of it since."""
        if pull.head.sha in (item["head"], commit):
            return pull.head.sha == commit
        await self.fetch(item)
        return await git_agrees(self._loop.directory, "merge-base", "--is-ancestor", commit, pull.head.sha)

    async def _may_push(self, pull: _Pull) -> bool:
        if pull.head.repo is None or not pull.is_fork or pull.maintainer_can_modify:
            return pull.head.repo is not None
        fork = await gh_json(
            self._loop.directory, "api", f"repos/{pull.head.repo.full_name}", type=_Repository
        )
        return fork.permissions.get("push", False)

    async def _remote(self, end: _End) -> str:
        """A remote that the user has for that repository, else its address in the protocol that they use."""
        assert end.repo is not None
        listing = await git(self._loop.directory, "remote", "--verbose")
        remotes: dict[str, str] = dict(re.findall(r"(?m)^(.*?)\t(.*) \(fetch\)", listing))
        for name, url in remotes.items():
            if re.search(rf"[:/]{re.escape(end.repo.full_name)}(\.git)?/?$", url, re.IGNORECASE):
                return name
        uses_ssh = any(re.match(r"ssh://|[\w.-]+@[\w.-]+:", url) for url in remotes.values())
        return end.repo.ssh_url if uses_ssh else end.repo.clone_url

    async def _pull(self, item: dict[str, Any]) -> _Pull:
        return await gh_json(self._loop.directory, "api", f"{self._repo}/pulls/{item['number']}", type=_Pull)

    async def _pages(self, path: str, kind: type[T], inside: str | None = None) -> list[T]:
        """`gh api --paginate` joins pages in a way that differs between its versions."""
        found: list[T] = []
        for number in count(1):
            address = f"{self._repo}/{path}per_page={_PAGE}&page={number}"
            page: Any = await gh_json(self._loop.directory, "api", address, type=object)
            try:
                found += [msgspec.convert(each, kind) for each in (page[inside] if inside else page)]
            except (msgspec.ValidationError, LookupError, TypeError) as error:
                raise GitError(
                    f"`gh api {address}` did not give the list that was expected: {error}"
                ) from None
            if len(found) < number * _PAGE:
                break
        return found


def _has_a_say(remark: _Remark, pull: _Pull) -> bool:
    return remark.author_association in _INSIDERS or (remark.user is not None and remark.user == pull.user)


def _markers(comments: list[_Remark], pull: _Pull) -> list[_Marker]:
    """The loop writes as one with a say, or as a bot if its token is an app's."""
    found = []
    for comment in comments:
        is_bot = comment.user is not None and comment.user.type == "Bot"
        if (marker := _MARKER.search(comment.body or "")) and (is_bot or _has_a_say(comment, pull)):
            with suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(marker[1], type=_Marker))
    return found


def _streak(markers: list[_Marker], head: str) -> int:
    return max((marker.streak for marker in markers if marker.pushed == head), default=0)


def _report(work: AttemptResult) -> str:
    """In a fence, where a model's words mention nobody and close no issue."""
    passed = [f"Passed: {finding.name}" for finding in work.evidence if finding.name != "approval"]
    said = work.output if isinstance(work.output, str) else msgspec.json.encode(work.output).decode()
    return fenced(clip(redact("\n".join([said.strip(), "", *passed])), 16_000))


async def propose(loop: Loop, how: PullRequestOptions, ticket: AttemptInput, work: AttemptResult) -> str:
    """Push an attempt's branch to `origin`, and give the address of its pull request."""
    if (branch := work.branch) is None:
        raise WorkFailed("nothing was changed, so there is no branch to open a pull request for")
    directory, ref = loop.directory, f"refs/heads/{branch}"
    base = how.base or loop.workspace.base or await git(directory, "branch", "--show-current")
    await git(directory, *_SIGNED_IN, "push", "--quiet", "origin", f"{ref}:{ref}")
    title = as_text(ticket.item.get("title") or f"{loop.objective.strip().splitlines()[0]} ({ticket.key})")
    title = " ".join(redact(title).replace("\0", "").split())[:120]
    body = f"{loop.objective.strip()[:20_000]}\n\n{_report(work)}\n"
    base = "" if base == "HEAD" else base.removeprefix("origin/")
    return await open_pull_request(directory, branch, base, title, body, draft=bool(how.draft), repo=how.repo)
