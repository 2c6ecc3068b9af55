"""Programs as immutable data, evaluated on an explicit stack so that depth costs no recursion."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, Never, TypeVar, overload

from taktio.core import groups
from taktio.core.op import Op
from taktio.core.programs import check_program

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
E = TypeVar("E", bound=Exception)

# Leaves hold a payload. From _MAP on, a node wraps an inner Expr and acts on its outcome.
_PURE, _PERFORM, _START, _THROW, _MAP, _BIND, _THEN, _CATCH, _FINALLY = range(9)


class Expr(Generic[T_co]):
    """A program that can be run any number of times. Build one with the functions of `taktio.expr`."""

    __slots__ = ("_inner", "_kind", "_payload")

    def __init__(self, kind: int, payload: Any, inner: Expr[Any] | None = None) -> None:
        self._kind = kind
        self._payload = payload
        self._inner: Any = inner

    def map(self, function: Callable[[T_co], U]) -> Expr[U]:
        """An Expr that runs this one, and gives `function(result)`."""
        return Expr(_MAP, _function(function, "map"), self)

    def bind(self, function: Callable[[T_co], Expr[U]]) -> Expr[U]:
        """An Expr that runs this one, and then the Expr that `function(result)` returns."""
        return Expr(_BIND, _function(function, "bind"), self)

    def then(self, following: Expr[U]) -> Expr[U]:
        """An Expr that runs this one, drops its result, and runs `following`."""
        return Expr(_THEN, check_expr(following, "then()"), self)

    @overload
    def catch(self, recover: Callable[[Exception], Expr[U]]) -> Expr[T_co | U]: ...
    @overload
    def catch(
        self, recover: Callable[[E], Expr[U]], kind: type[E] | tuple[type[E], ...]
    ) -> Expr[T_co | U]: ...
    def catch(self, recover: Callable[[Any], Expr[U]], kind: Any = Exception) -> Expr[T_co | U]:
        """Continue with `recover(error)` if this raises an error of `kind`."""
        issubclass(Exception, kind)  # Refuses what is not a class now, not in the middle of a failure.
        return Expr(_CATCH, (_function(recover, "catch"), kind), self)

    def __await__(self) -> Generator[Any, Any, T_co]:
        return _evaluate(self).__await__()


async def _evaluate(node: Any) -> Any:
    stack: list[Any] = []
    value: Any = None
    error: BaseException | None = None
    while node is not None or stack:
        try:
            if node is not None:
                while node._kind >= _MAP:
                    stack.append(node)
                    node = node._inner
                kind, payload, node = node._kind, node._payload, None
                if kind == _PURE:
                    value = payload
                elif kind == _PERFORM:
                    value = await payload
                elif kind == _START:
                    value = await payload()
                else:
                    error = payload[0].with_traceback(payload[1])
                continue
            frame = stack.pop()
            kind, payload = frame._kind, frame._payload
            if kind == _FINALLY:
                outcome = pure(value) if error is None else Expr(_THROW, (error, error.__traceback__))
                node, error = check_expr(payload(), "bracket()'s release").then(outcome), None
            elif error is not None:
                if kind == _CATCH and isinstance(error, payload[1]):
                    caught, error = error, None
                    node = check_expr(payload[0](caught), "catch()'s function")
            elif kind == _MAP:
                value = payload(value)
            elif kind == _BIND:
                node = check_expr(payload(value), "bind()'s function")
            elif kind == _THEN:
                node = payload
        except GeneratorExit:
            raise
        except BaseException as failure:
            error = failure
    if error is not None:
        raise error
    return value


def check_expr(value: Expr[T], source: str) -> Expr[T]:
    if not isinstance(value, Expr):
        raise TypeError(
            f"{source} needs an Expr, got {type(value).__name__}; "
            "use expr.pure for a value, expr.perform for an operation, or expr.reify for a coroutine"
        )
    return value


def _function(value: T, method: str) -> T:
    if not callable(value):
        raise TypeError(f"{method}() needs a function, got {type(value).__name__}")
    return value


def pure(value: T) -> Expr[T]:
    """An Expr that does nothing, and gives `value`."""
    return Expr(_PURE, value)


def perform(op: Op[T]) -> Expr[T]:
    """An Expr that performs `op` each time it is run, and gives its result."""
    if not isinstance(op, Op):
        raise TypeError(
            f"perform() needs an operation, got {type(op).__name__}; for a coroutine use expr.reify"
        )
    return Expr(_PERFORM, op)


def throw(error: Exception) -> Expr[Never]:
    """An Expr that raises `error`."""
    if not isinstance(error, Exception):
        raise TypeError(f"throw() needs an exception instance, got {type(error).__name__}")
    return Expr(_THROW, (error, error.__traceback__))


def all(*exprs: Expr[T]) -> Expr[list[T]]:
    """An Expr that runs `exprs` together, as `taktio.gather` does, and gives their results in order."""
    for each in exprs:
        check_expr(each, "all()")
    return Expr(_START, lambda: groups.gather(*exprs))


def race(*exprs: Expr[T]) -> Expr[T]:
    """An Expr that gives the outcome of the first of `exprs` to finish, as `taktio.race` does."""
    for each in exprs:
        check_expr(each, "race()")
    return Expr(_START, lambda: groups.race(*exprs))


def bracket(acquire: Expr[T], use: Callable[[T], Expr[U]], release: Callable[[T], Expr[Any]]) -> Expr[U]:
    """Acquire, use, and then release exactly once, however `use` ends: cancellation included.

    Args:
        acquire: Gives the resource. If it fails, nothing is released.
        use: Takes the resource, and returns the Expr whose result is the bracket's.
        release: Takes the resource, and returns the Expr that frees it. That is shielded from cancellation.
    """
    _function(use, "bracket")
    _function(release, "bracket")

    def guarded(resource: T) -> Expr[U]:
        def releasing() -> Expr[Any]:
            cleanup = check_expr(release(resource), "bracket()'s release")
            return Expr(_START, lambda: groups.shield(cleanup))

        return Expr(_FINALLY, releasing, pure(resource).bind(use))

    return check_expr(acquire, "bracket()").bind(guarded)


def reify(program: Awaitable[T] | Callable[[], Awaitable[T]]) -> Expr[T]:
    """A program as an Expr. A coroutine is good for one run; a function that makes one, for any number."""
    if callable(program):
        return Expr(_START, program)
    check_program(program)
    if not isinstance(program, Coroutine):
        return Expr(_PERFORM, program)
    unspent = [program]

    def once() -> Awaitable[T]:
        if not unspent:
            raise RuntimeError(
                "this Expr holds a coroutine, which has run; pass reify() its function instead"
            )
        return unspent.pop()

    return Expr(_START, once)


def reflect(expr: Expr[T]) -> Awaitable[T]:
    """An Expr as a program to await or pass to `Exec`, as often as you like."""
    return check_expr(expr, "reflect()")
