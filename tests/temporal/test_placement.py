from functools import partial

import pytest

pytest.importorskip("temporalio")

from taktio import ops
from taktio.durable import Store, step
from taktio.temporal import TemporalStore
from taktio.temporal.placement import uses_disk
from tests.temporal import programs


@pytest.mark.parametrize(
    "op, stays",
    [
        (ops.Run(["true"]), True),
        (ops.WriteFile("file", b""), True),
        (step(ops.Run, ["true"], idempotent=True), True),
        (step(partial(ops.Run, ["true"], cwd="/")), True),
        (ops.ReadFile("file"), False),
        (step(abs, -1), False),
    ],
)
def test_a_step_that_leaves_files_ties_its_run_to_the_machine(op, stays):
    assert uses_disk(op) is stays


def test_a_child_ties_its_parent_only_if_it_is_kept_in_a_file(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        assert uses_disk(store.run("child", programs.wide, 1))
    assert not uses_disk(TemporalStore("127.0.0.1:1").run("child", programs.wide, 1))
