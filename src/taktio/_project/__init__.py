"""What workflows and loops share: the project's folders, its repository, its gates and its YAML files."""

from .commands import CommandResult, run_command, run_gate, strict_shell
from .document import NESTING, Node, parse_document, read_bytes, read_document, read_text, read_yaml
from .folders import HOME, find_project, make_home, mock_logs, repository_root, safe_name, user_folder
from .problems import Place, Problem, WorkflowError, choose_from, did_you_mean, quote, refusal
from .repository import (
    GitError,
    add_worktree,
    attempt,
    git,
    git_agrees,
    has_branch,
    identity,
    output,
    remove_worktree,
    repair_worktree,
    start_point,
)
from .shapes import convert
from .tree import COMMITTED, changes_since, mark_tree

__all__ = [
    "COMMITTED",
    "HOME",
    "NESTING",
    "CommandResult",
    "GitError",
    "Node",
    "Place",
    "Problem",
    "WorkflowError",
    "add_worktree",
    "attempt",
    "changes_since",
    "choose_from",
    "convert",
    "did_you_mean",
    "find_project",
    "git",
    "git_agrees",
    "has_branch",
    "identity",
    "make_home",
    "mark_tree",
    "mock_logs",
    "output",
    "parse_document",
    "quote",
    "read_bytes",
    "read_document",
    "read_text",
    "read_yaml",
    "refusal",
    "remove_worktree",
    "repair_worktree",
    "repository_root",
    "run_command",
    "run_gate",
    "safe_name",
    "start_point",
    "strict_shell",
    "user_folder",
]
