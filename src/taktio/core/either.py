"""A result or an error, as a value."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from taktio.core.backend import BackendError

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


@dataclass(frozen=True)
class Right(Generic[T_co]):
    """The program returned `value`."""

    value: T_co

    def map(self, function: Callable[[T_co], U]) -> Right[U]:
        """A `Right` of `function(value)`."""
        return Right(function(self.value))

    def bind(self, function: Callable[[T_co], Right[U] | Left]) -> Right[U] | Left:
        """`function(value)`, which is a `Right` or a `Left`."""
        return function(self.value)

    def map_error(self, function: Callable[[Exception], Exception]) -> Self:
        """This `Right`: `function` is not called."""
        return self


@dataclass(frozen=True)
class Left:
    """The program raised `error`."""

    error: Exception

    def map(self, function: Callable[[Any], Any]) -> Self:
        """This `Left`: `function` is not called."""
        return self

    def bind(self, function: Callable[[Any], Any]) -> Self:
        """This `Left`: `function` is not called."""
        return self

    def map_error(self, function: Callable[[Exception], Exception]) -> Left:
        """A `Left` of `function(error)`."""
        return Left(function(self.error))


async def attempt(program: Awaitable[U]) -> Right[U] | Left:
    """Cancellation, Ctrl-C and a broken backend are not the program's errors, and stay exceptions."""
    try:
        return Right(await program)
    except BackendError:
        raise
    except Exception as error:
        return Left(error)
