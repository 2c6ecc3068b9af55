"""What lets a run outlive changes: tags, migration, matching by id, and a project that moves."""

import shutil
import sqlite3
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

import taktio
from taktio import Exec, ops
from taktio.agents import Ask, Message, Mock, Reply
from taktio.durable import Approval, Diverged, Store, StoreError, matched_by, step, tags
from taktio.durable.run import Codec
from taktio.durable.sqlite import store_lock
from tests.durable import fixture
from tests.durable.cases import effects, note
from tests.durable.support import park

# The classes that format 1 could store: what the engines record, and the public values and errors.
STORED_IN_FORMAT_1 = """
agents.agent AgentResult
agents.errors ModelError TransientError RateLimited TruncatedStream PermanentError NotInstalled
agents.errors ContextOverflow InvalidOutput TurnLimit
agents.mcp Listing
agents.messages Usage Prices ToolCall ToolResult Message Reply
agents.tools ToolError
backends.choice BackendInfo
core.backend BackendError
core.either Right Left
core.sync ChannelClosed
durable.budget Budget
durable.errors RunHalted Parked Stopped BudgetExceeded Diverged AlreadyRunning OutcomeUnknown Unrecordable
durable.errors StoreError NotFound
durable.records Answer Wait StepInfo RunInfo
http.errors HttpError InvalidRequest UnsupportedScheme ConnectError TlsError ProxyError NetworkError TimedOut
http.errors ProtocolError Truncated DecodingError TooLarge StatusError
http.request Timeout
http.response Headers Response
http.sse Event
loops.errors LoopError Failed
loops.records Attempt Spend Finding Format Ticket Outcome Receipt Item Round Concern Status
loops.workspace Bench Changes
ops.run RunResult RunTimeout
workflows.engine.gates GateResult
workflows.format.conditions Ref Constant Truth Comparison Contains Exists Aggregate Condition
workflows.format.model Facet Persona Target Rule Report CommandGate McpServer Selector PoolEntry DynamicFacets
workflows.format.model CompletionRetry SharedRule AgentStep Team CallStep Selection ParallelStep LoopMonitor
workflows.format.model Workflow
workflows.format.problems Place Problem WorkflowError
workflows.format.settings Routes Permissions GateOverrides Settings AgentChoice
workflows.git GitError
workflows.plan Plan
workflows.program Failed
workflows.scenario FileWrite Chunk Entry Blocked
workflows.values PullRequest Request Outcome Frame ResumePoint Result Abort
workflows.version Format
"""


@pytest.mark.slow
def test_each_name_of_format_1_stands_for_exactly_one_class():
    for package in "agents", "agents.mcp", "http", "loops", "workflows":
        import_module(f"taktio.{package}")
    rows = [line.split() for line in STORED_IN_FORMAT_1.strip().splitlines()]
    names = [f"taktio.{module}:{name}" for module, *classes in rows for name in classes]
    found = {name: tags.tagged(tags.modernised(name)) for name in names}
    known = [tags.tag_of(cls) for cls in tags.loaded_classes()]
    lost = [name for name in names if not found[name] or known.count(tags.modernised(name)) != 1]
    assert not lost, f"add rows to tags.FORMAT_1 for {' '.join(lost)}"


def test_a_class_that_keeps_its_tag_may_change_its_name_and_its_fields(monkeypatch):
    class Renamed(msgspec.Struct):
        __module__, __tag__ = "taktio.elsewhere", "agents.Reply"
        parts: list

        @classmethod
        def __restore__(cls, fields):
            return cls(fields.get("parts") or [fields["text"]])

    data = Codec().encode(Reply("Hi"))
    assert b"agents.Reply" in data and b"taktio" not in data
    monkeypatch.setitem(tags._classes, "agents.Reply", Renamed)
    assert Codec().decode(data) == Codec().decode(Codec().encode(Renamed(["Hi"]))) == Renamed(["Hi"])


@pytest.fixture
def old(tmp_path):
    return shutil.copy(fixture.PATH, tmp_path)


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


def test_migration_leaves_no_old_name(old):
    name = b"taktio.agents.messages:Reply".hex().upper()
    assert name in str(dump(old))
    Store(old).close()
    assert dump(old)[0] == 2 and name not in str(dump(old))


def test_a_migration_that_fails_changes_nothing(old, monkeypatch):
    before = dump(old)
    monkeypatch.setattr("taktio.durable.sqlite.tables.retagged", lambda data: 1 / 0)
    with pytest.raises(StoreError):
        Store(old)
    assert dump(old) == before


def test_a_store_is_not_migrated_under_an_earlier_release_that_drives_a_run(old):
    (lock := store_lock(old, "unknown")).acquire()
    with pytest.raises(StoreError, match="an earlier taktio drives its run 'unknown'"):
        Store(old)
    lock.release()
    assert dump(old)[0] == 1 and Store(old).status("unknown").status == "interrupted"


def test_a_run_begun_in_format_1_may_be_matched_by_id(old):
    async def reworded():
        with matched_by("payment"):
            return await step(str, "other arguments", name="renamed")

    async def of_another_kind():
        with matched_by("payment"):
            return await ops.Now()

    with Store(old) as store:
        with pytest.raises(Diverged):
            Exec(store.run("unknown", of_another_kind))
        assert park(store.run("unknown", reworded)).waiting[0].key == fixture.KEY
        store.resolve("unknown", value="paid")
        assert Exec(store.run("unknown", reworded)) == "paid"


def test_within_matched_by_only_kind_order_and_id_count(store, folder):
    def version(id, words):
        async def program():
            with matched_by(id):
                await taktio.gather(step(note, folder, words, name=words), Ask(Mock([words]), words))
                await Approval(words)
            return await step(note, folder, words)

        return store.run("r", program)

    park(version("plan", "first"))
    store.approve("r")
    with pytest.raises(Diverged):
        Exec(version("other", "first"))
    assert Exec(version("plan", "second")) == "second" and effects(folder) == ["first", "second"]


def test_a_transcript_may_be_reworded_but_not_lengthened(store):
    async def program():
        await Ask(Mock(["Hi"]), messages)
        await Approval("?")

    messages = [Message(role, "as it was") for role in ("user", "assistant", "user", "user")]
    park(store.run("r", program))
    messages[0] = messages[3] = Message("user", "edited")
    park(store.run("r", program))
    messages.append(Message("user", "more"))
    with pytest.raises(Diverged):
        Exec(store.run("r", program))


def test_a_run_goes_on_when_its_argument_has_gained_a_field(store, monkeypatch):
    def order_class(*fields):
        cls = msgspec.defstruct("Order", [("item", str), *fields], module=__name__)
        monkeypatch.setitem(globals(), "Order", cls)
        return cls

    async def program(order):
        return (await Approval("?")).approved

    park(store.run("r", program, order_class()("tea")))
    store.approve("r")
    order = order_class(("count", int, 1))
    with pytest.raises(Diverged):
        Exec(store.run("r", program, order("tea", 2)))
    assert Exec(store.run("r", program, order("tea"))) and store.arguments("r") == (order("tea"),)


def test_a_scripts_run_resumes_after_its_project_is_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    script = Path(tmp_path, "old/jobs/release.py")
    script.parent.mkdir(parents=True)
    script.write_text(
        "from taktio.durable import Approval\nasync def main(): return (await Approval('?')).by\n"
    )
    main = type(sys)("__main__")
    main.__file__ = str(script)
    exec(script.read_text(), vars(main))
    with monkeypatch.context() as patch, Store(tmp_path / "old/.taktio/runs.db") as store:
        patch.setitem(sys.modules, "__main__", main)
        park(store.run("r", main.main))
    (tmp_path / "old").rename(tmp_path / "new")
    with Store(tmp_path / "new/.taktio/runs.db") as store:
        store.approve("r", by="ops")
        assert Exec(store.resume("r")) == "ops"
