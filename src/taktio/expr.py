"""Programs as data: immutable, reusable, and safe at any depth. Run one with `ExecExpr`."""

from taktio.core.expr import Expr, all, bracket, perform, pure, race, reflect, reify, throw

__all__ = ["Expr", "all", "bracket", "perform", "pure", "race", "reflect", "reify", "throw"]
