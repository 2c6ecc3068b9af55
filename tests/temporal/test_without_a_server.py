import sys
from pathlib import Path

import pytest

from taktio.cli import main
from taktio.cli.options import options_naming
from taktio.durable import Unrecordable
from tests.temporal import programs
from tests.temporal.cluster import free_port

temporal = pytest.importorskip("taktio.temporal", exc_type=ImportError)


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.mark.parametrize("command", ["runs", "worker"])
def test_an_unreachable_server_is_named_with_what_to_do(address, command, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("taktio.observe.dump_on", lambda: None)
    monkeypatch.setenv("TEMPORAL_API_KEY", "dummy-key-of-some-length")
    assert main([command, "--temporal", address]) == 1
    said = capsys.readouterr().err
    assert f"cannot reach Temporal at {address}" in said and "start-dev" in said and "dummy" not in said


def test_a_suggested_command_names_the_same_place(address):
    usual = temporal.TemporalStore(address)
    other = temporal.TemporalStore(address, namespace="team", task_queue="gpu")
    assert options_naming(usual) == ["--temporal", address]
    assert options_naming(other) == ["--temporal", address, "--namespace", "team", "--task-queue", "gpu"]


def test_a_missing_extra_is_named(address, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "taktio.temporal")
    monkeypatch.setitem(sys.modules, "temporalio", None)
    assert main(["runs", "--temporal", address]) == 1
    assert "pip install temporalio" in capsys.readouterr().err


def test_an_option_outranks_the_setting(address, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TAKTIO_TEMPORAL", address)
    assert main(["runs", "--store", str(tmp_path / "absent.db")]) == 1
    assert "there is no store" in capsys.readouterr().err
    assert main(["runs", "--store", "a.db", "--temporal", address]) == 1
    assert "not both" in capsys.readouterr().err


def test_settings_follow_the_sdk(address, monkeypatch, tmp_path):
    from taktio.temporal.connection import Target

    profile = Path(tmp_path, "temporal.toml")
    profile.write_text(f'[profile.ours]\naddress = "{address}"\nnamespace = "filed"\n')
    settings = {"CONFIG_FILE": str(profile), "PROFILE": "ours", "API_KEY": "dummy", "TASK_QUEUE": "queue"}
    for name, value in settings.items():
        monkeypatch.setenv(f"TEMPORAL_{name}", value)
    target = Target.of(None, None, None)
    assert (target.address, target.namespace, target.task_queue) == (address, "filed", "queue")
    assert target.options["api_key"] == "dummy" and target.options["tls"]
    assert "dummy" not in repr(target) + repr(temporal.TemporalStore())
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "set")
    assert [Target.of(None, given, None).namespace for given in (None, "given")] == ["set", "given"]


def test_what_cannot_reach_a_worker_is_refused_before_a_run_starts(address):
    store = temporal.TemporalStore(address)
    with pytest.raises(Unrecordable, match="top level of a module"):
        store.run("run", lambda: programs.wide(1))
    with pytest.raises(Unrecordable, match="Temporal's limit"):
        store.run("run", programs.returning, bytes(3 << 20))
