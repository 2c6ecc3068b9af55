import json
import os
import sys

import pytest

from taktio import Exec, race
from taktio.agents import Agent, Command, Mock, OpenAI, Reply, ToolCall
from tests.agents.processes import assert_dies, assert_dies_with_its_parent, line_written


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "work"
    (root / ".git/hooks").mkdir(parents=True)
    (root / "src").mkdir()
    (root / "src/a.py").write_text("one\ntwo\none\n")
    (root / ".git/config").write_text("one\n")
    (tmp_path / "work-other").mkdir()
    (tmp_path / "work-other/private").write_text("one private\n")
    (root / "out").symlink_to(tmp_path / "work-other")
    (root / "file-link").symlink_to(tmp_path / "work-other/private")
    (root / "dangling").symlink_to(tmp_path / "work-other/new")
    (root / "hooks").symlink_to(".git/hooks")
    (root / "loop").symlink_to("loop")
    return root


def working(root, *calls, permission="full"):
    reply = Reply(tool_calls=tuple(ToolCall("1", name, json.dumps(arguments)) for name, arguments in calls))
    return Agent(Mock([reply, "done"]), workspace=root, permission=permission).run("go")


def use(root, name, permission="full", **arguments):
    return Exec(working(root, (name, arguments), permission=permission)).messages[2]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "read list search"),
        ({"permission": "edit", "sandbox": False}, "read list search edit write"),
        ({"permission": "full"}, "read list search edit write shell"),
        ({"permission": "edit", "allowed_tools": ["Read", "write", "WebFetch"]}, "read write"),
        ({"permission": "full", "allowed_tools": []}, ""),
    ],
)
def test_the_mode_decides_which_tools_exist(root, options, names):
    mock = Mock(["done"])
    Exec(Agent(mock, workspace=root, **options).run("go"))
    assert [tool.name for tool in mock.asks[0].tools] == names.split()
    assert all(tool.idempotent == (tool.name in ("read", "list", "search")) for tool in mock.asks[0].tools)


def test_a_tool_beyond_the_mode_does_nothing(root):
    assert use(root, "write", "readonly", path="new", content="x").is_error
    assert use(root, "shell", "readonly", command="touch new").is_error
    assert not (root / "new").exists()


@pytest.mark.parametrize(
    "path",
    [
        "../work-other/private",
        "{other}/private",
        "src/../../work-other",
        "missing/../../work-other/private",
        "out",
        "out/private",
        "out/new/deeper",
        "file-link",
        "dangling",
        "loop/../out/private",
        "a\0b",
    ],
)
def test_no_file_tool_leaves_the_workspace(root, path):
    other = root.parent / "work-other"
    path = path.format(other=other)
    for name, arguments in {
        "read": {},
        "list": {},
        "search": {"pattern": "one"},
        "write": {"content": "x"},
        "edit": {"old": "one", "new": "x"},
    }.items():
        answer = use(root, name, path=path, **arguments)
        assert answer.is_error and "one private" not in answer.content
    assert {file.name: file.read_text() for file in other.iterdir()} == {"private": "one private\n"}


@pytest.mark.parametrize(
    "path", [".git/config", ".GIT/config", "hooks/pre-commit", "src/.git", "src/../.git/x"]
)
def test_git_s_own_files_cannot_be_written(root, path):
    assert "cannot be written" in use(root, "write", path=path, content="x").content
    assert "cannot be written" in use(root, "edit", path=path, old="one", new="x").content


def test_a_hard_link_does_not_carry_a_write_outside(root):
    os.link(root / "out/private", root / "hard")
    assert not use(root, "write", path="hard", content="x").is_error
    assert (root / "out/private").read_text() == "one private\n"


def test_reading(root):
    os.mkfifo(root / "fifo")
    (root / "wide").write_text("hi", encoding="utf-16")
    with open(root / "huge", "wb") as huge:
        huge.truncate(1 << 30)
    assert use(root, "read", path=str(root / "src/a.py")).content == "1\tone\n2\ttwo\n3\tone"
    assert use(root, "read", path="src/a.py", start=2, count=1).content == "2\ttwo\n[the file has 3 lines]"
    for path, cause in [("fifo", "no file"), ("nowhere", "no file"), ("wide", "UTF-16"), ("huge", "limit")]:
        assert cause in use(root, "read", path=path).content


def test_listing_and_searching_follow_no_link_and_skip_git(root):
    assert use(root, "list").content.split() == [
        ".git/",
        "dangling",
        "file-link",
        "hooks",
        "loop",
        "out",
        "src/",
    ]
    for pattern in ("*.py", "**/*.py", "src/**/*.py", "a.py"):
        assert use(root, "list", pattern=pattern).content == "src/a.py"
    assert use(root, "list", pattern="private").content == "[nothing]"
    assert use(root, "search", pattern="ONE", ignore_case=True).content == "src/a.py:1:one\nsrc/a.py:3:one"
    assert use(root, "search", pattern="t.o", path="src/a.py").content == "src/a.py:2:two"
    assert use(root, "search", pattern="one", files="*.md").content == "[no match]"
    assert use(root, "search", pattern="--version").content == "[no match]"
    assert use(root, "search", pattern="(").is_error


def test_an_edit_must_be_unambiguous(root):
    assert "2 times" in use(root, "edit", path="src/a.py", old="one", new="1").content
    assert "not in" in use(root, "edit", path="src/a.py", old="three", new="3").content
    use(root, "edit", path="src/a.py", old="one", new="1", every=True)
    assert (root / "src/a.py").read_text() == "1\ntwo\n1\n"


def test_an_edit_keeps_the_file_s_mark_line_ends_bytes_and_mode(root):
    (root / "w").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n\xe9\r\n")
    (root / "w").chmod(0o755)
    assert use(root, "read", path="w", count=2).content.startswith("1\ta\n2\tb\n")
    use(root, "edit", path="w", old="a\nb", new="x\ny")
    use(root, "edit", path="w", old="y", new="y\nz")
    assert (root / "w").read_bytes() == b"\xef\xbb\xbfx\r\ny\r\nz\r\n\xe9\r\n"
    assert os.access(root / "w", os.X_OK)


def test_one_turn_s_changes_happen_in_order_so_none_is_lost(root, host):
    edits = [("edit", {"path": "d/e/f", "old": letter, "new": letter.upper()}) for letter in "abc"]
    host(working(root, ("write", {"path": "d/e/f", "content": "abc"}), *edits))
    assert (root / "d/e/f").read_text() == "ABC"


def test_the_shell_reports_output_and_status(root):
    answer = use(root, "shell", command="cat; ls src; echo bad >&2; exit 3")
    assert (answer.content, answer.is_error) == ("a.py\nbad\n\n[exit status 3]", True)
    flood = use(root, "shell", command="echo first; head -c 5000000 /dev/zero; echo last").content
    assert flood.startswith("first") and flood.endswith("last\n") and len(flood) < 41_000


def test_the_shell_inherits_no_provider_s_key(root, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GROQ_API_KEY", "ODDLY_NAMED", "ORDINARY"):
        monkeypatch.setenv(name, f"dummy-{name}")
    provider = OpenAI("m", base_url="http://127.0.0.1:1", api_key=os.environ["ODDLY_NAMED"])
    assert use(root, "shell", command="env | grep =dummy-").content == "ORDINARY=dummy-ORDINARY\n"
    del provider


def test_a_background_job_neither_holds_the_shell_nor_outlives_it(root):
    assert use(root, "shell", command="sleep 600 & echo $! > pid; echo started").content == "started\n"
    assert_dies(root / "pid")


def test_the_shell_has_a_time_limit(root):
    assert "killed after 0.05 s" in use(root, "shell", command="sleep 600 & wait", timeout=0.05).content


def test_cancelling_ends_the_shell_s_whole_tree(root, host):
    host(
        race(
            working(root, ("shell", {"command": "sleep 600 & echo $! > pid; wait"})),
            line_written(root / "pid"),
        )
    )
    assert_dies(root / "pid")


def test_the_shell_dies_with_a_killed_parent(root):
    script = """if True:
        import sys, taktio
        from taktio.agents import Agent, Mock, ToolCall
        call = ToolCall("1", "shell", '{"command": "cat; sleep 600 & echo $! > pid; wait"}')
        taktio.Exec(Agent(Mock([call]), workspace=sys.argv[1], permission="full").run("go"))
    """
    assert_dies_with_its_parent([sys.executable, "-c", script, root], root / "pid")


def test_an_agent_s_own_variables_reach_its_shell_or_its_program(root):
    shell = Mock([ToolCall("1", "shell", '{"command": "printf $OWN"}'), "done"])
    for provider, index in [(shell, 2), (Command(["sh", "-c", "printf $OWN"]), 1)]:
        agent = Agent(provider, workspace=root, permission="full", env={"OWN": "given"})
        assert Exec(agent.run("go")).messages[index].content == "given"


def test_the_journal_cannot_be_written(root):
    (root / ".taktio").mkdir()
    (root / ".taktio/runs.db").write_text("kept")
    assert use(root, "write", path=".taktio/runs.db", content="").is_error
    assert use(root, "read", path=".taktio/runs.db").content == "1\tkept"
