"""What is wrong with a file, where, and what to do about it."""

import difflib
import unicodedata
from collections.abc import Iterable

from msgspec import Struct


class Place(Struct, frozen=True):
    """A file and a line counted from 1. Line 0 stands for the whole file."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Problem(Struct, frozen=True):
    """An error or a warning. `str()` gives one line that is safe to print to a terminal."""

    place: Place
    cause: str
    fix: str

    def __str__(self) -> str:
        line = ": ".join(filter(None, (str(self.place), self.cause))) + (f". {self.fix}" if self.fix else "")
        return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


class WorkflowError(ValueError):
    """A workflow, or a file or setting that it needs, cannot be used."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem


def refusal(place: Place, cause: str, fix: str) -> WorkflowError:
    return WorkflowError(Problem(place, cause, fix))


def quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def did_you_mean(word: str, known: Iterable[str], *, cutoff: float = 0.7) -> str:
    """A question naming the nearest of `known`, or nothing when none is near."""
    by_folded = {name.casefold(): name for name in known}
    folded = unicodedata.normalize("NFKC", word[:200]).casefold()
    near = difflib.get_close_matches(folded, by_folded, n=1, cutoff=cutoff)
    return f"Did you mean {quote(by_folded[near[0]])}?" if near else ""


def choose_from(word: str, known: Iterable[str], *, otherwise: str = "Remove it.") -> str:
    """A fix for a name that is not in `known`: the nearest one, else the list."""
    names = list(known)
    if not names:
        return otherwise
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return did_you_mean(word, names) or f"Use one of: {listed}."
