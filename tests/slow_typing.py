import os
from pathlib import Path

import mypy.api

PROGRAM = """
from typing import assert_type
import taktio
from taktio import Exec, ExecError, ExecExpr, Left, Op, Right, aio, expr, ops

class Price(Op[float]): ...

async def count() -> int:
    assert_type(await Price(), float)
    assert_type(await aio.Exec(ops.ReadFile("a")), bytes)
    assert_type(await aio.ExecExpr(expr.pure("a")), str)
    return 1

assert_type(Exec(count()), int)
assert_type(Exec(taktio.gather(count(), count())), list[int])
assert_type(Exec(ops.Run(["true"])).stdout, bytes)
assert_type(Exec(ops.Call(count)), int)
assert_type(ExecError(count()), Right[int] | Left)
assert_type(ExecExpr(expr.perform(ops.ReadFile("a")).map(len)), int)
assert_type(ExecExpr(expr.perform(Price()).bind(lambda price: expr.pure([price]))), list[float])
wrong: str = Exec(count())
"""


def test_result_types_are_inferred():
    cache = Path(__file__).parent.parent / ".mypy_cache" / "users"
    report, _, _ = mypy.api.run(["--config-file", os.devnull, "--cache-dir", str(cache), "-c", PROGRAM])
    errors = [line for line in report.splitlines() if ": error:" in line]
    assert len(errors) == 1 and '"int"' in errors[0] and f":{PROGRAM.count(chr(10))}:" in errors[0], report
