"""Reading issues and pull requests through `gh`. Each function raises `GitError`."""

from typing import Any

import msgspec
from msgspec import Struct

from taktio._project import GitError, gh_json, output

__all__ = ["issue_as_task", "read_pull", "review_as_task"]

MANAGED = "<!-- takt:managed -->"  # In a pull request's body, for `managed_by_takt`.
_ALL = "--limit=100000"


class _Named(Struct):
    name: str = ""
    login: str = ""


class _Comment(Struct):
    body: str
    author: _Named | None = None
    path: str = ""  # Of a comment on a line, as is the next.
    line: int | None = None


class GitHubIssue(Struct, rename="camel"):
    title: str
    number: int = 0
    body: str | None = None
    updated_at: str = ""
    labels: tuple[_Named, ...] = ()
    comments: tuple[_Comment, ...] = ()


class GitHubPull(GitHubIssue, rename="camel"):
    url: str = ""
    state: str = "OPEN"
    author: _Named | None = None
    head_ref_name: str = ""
    base_ref_name: str = ""
    is_cross_repository: bool = False
    is_draft: bool = False
    reviews: tuple[_Comment, ...] = ()

    def own_branch(self) -> str:
        """Its head, if work can be pushed there. A fork's `main` must never be taken for ours."""
        if self.is_cross_repository:
            raise GitError(
                f"#{self.number} comes from a fork; run `gh pr checkout {self.number}`, and work there"
            )
        if self.state != "OPEN":
            raise GitError(f"#{self.number} is {self.state.lower()}; name an open pull request")
        return self.head_ref_name


def _query(kind: type[Struct], repo: str | None = None, *, without: tuple[str, ...] = ()) -> list[str]:
    fields = ",".join(name for name in kind.__struct_encode_fields__ if name not in without)
    return ["--json", fields, *([f"--repo={repo}"] if repo else [])]


async def read_issue(directory: str, number: int, repo: str | None = None) -> GitHubIssue:
    return await gh_json(
        directory, "issue", "view", str(number), *_query(GitHubIssue, repo), type=GitHubIssue
    )


async def read_pull(directory: str, number: int, repo: str | None = None) -> GitHubPull:
    return await gh_json(directory, "pr", "view", str(number), *_query(GitHubPull, repo), type=GitHubPull)


async def list_open(directory: str, noun: str) -> list[Any]:
    """The open ones of "issue" or "pr", the latest to change first, without their comments."""
    kind: Any = GitHubPull if noun == "pr" else GitHubIssue
    query = _query(kind, without=("comments", "reviews"))
    found = await gh_json(directory, noun, "list", "--state=open", _ALL, *query, type=list[kind])
    return sorted(found, key=lambda each: (each.updated_at, each.number), reverse=True)


async def issue_as_task(directory: str, number: int, repo: str | None) -> str:
    issue = await read_issue(directory, number, repo)
    comments = [f"Comment:\n{comment.body}" for comment in issue.comments]
    return "\n\n".join(filter(None, [f"{issue.title} (#{number})", issue.body, *comments]))


async def review_as_task(directory: str, pull: GitHubPull, repo: str | None) -> str:
    """What the reviewers of a pull request have asked for. Empty if they have said nothing."""
    path = f"repos/{repo or '{owner}/{repo}'}/pulls/{pull.number}/comments"
    lines = await output(["gh", "api", "--paginate", "--jq=.[]", path], directory)
    try:
        on_lines = msgspec.json.Decoder(_Comment).decode_lines(lines)
    except msgspec.DecodeError as error:
        raise GitError(f"`gh api` did not print the comments that were asked for: {error}") from None
    said = [f"Review:\n{each.body}" for each in pull.reviews if each.body.strip()]
    said += [f"On {each.path}{f':{each.line}' if each.line else ''}:\n{each.body}" for each in on_lines]
    said += [f"Comment:\n{each.body}" for each in pull.comments]
    heading = f"Address the review of #{pull.number}: {pull.title}"
    return "\n\n".join(filter(None, [heading, pull.body, *said])) if said else ""
