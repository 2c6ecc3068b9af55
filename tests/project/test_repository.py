import os
from pathlib import Path

from taktio import Exec, gather
from taktio._project import add_worktree, find_project, git, remove_worktree, repair_worktree, start_point


def test_a_project_is_found_from_a_subfolder_and_not_above_its_repository(sh, tmp_path):
    sh("mkdir -p ../.takt ../loose a/b c/.takt c/d")
    top = os.getcwd()
    assert [find_project(f"{top}/{name}") for name in ("a/b", "c/d", "c")] == [top, f"{top}/c", f"{top}/c"]
    assert find_project(f"{tmp_path}/loose") == f"{tmp_path}/loose"


def test_a_hook_gets_no_providers_key(sh, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-0123456789")
    sh("mkdir -p .git/hooks; cd .git/hooks; echo 'env > seen' > pre-commit; chmod +x pre-commit")
    Exec(git(".", "commit", "--allow-empty", "-m", "Second"))
    assert "HOME=" in (seen := Path("seen").read_text()) and "dummy-0123" not in seen


def test_a_branch_that_is_only_on_the_remote_is_found(sh):
    commit = sh("git update-ref refs/remotes/origin/far HEAD; git rev-parse HEAD")
    assert [Exec(start_point(".", name)) for name in ("far", "gone", "--all")] == [commit, None, None]


def test_worktrees_are_made_and_removed_at_once(sh, tmp_path):
    paths = [f"{tmp_path}/tree{n}" for n in range(4)]
    Exec(gather(*(add_worktree(".", path) for path in paths)))
    Exec(gather(*(remove_worktree(".", path) for path in paths[1:]), add_worktree(".", paths[0], branch="b")))
    assert (
        len(sh("git worktree list").splitlines()) == 2 and sh("git -C ../tree0 branch --show-current") == "b"
    )


def test_a_copys_worktree_is_repaired_and_the_originals_is_left_alone(sh, tmp_path):
    Exec(add_worktree(".", os.path.abspath("tree")))
    before = sh("cp -a . ../copy; git worktree list")
    repair_worktree(f"{tmp_path}/copy", f"{tmp_path}/copy/tree")
    assert sh("git worktree list") == before
    assert sh("git -C ../copy/tree worktree list").count("/copy") == 2
