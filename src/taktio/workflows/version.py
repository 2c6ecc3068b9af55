"""The version of all that workflows store. docs/store-format.md says when to raise it."""

from typing import Any

from msgspec import Struct

from taktio.durable import StoreError

VERSION = 1


class Unreadable(StoreError):
    """One run or task is damaged, or is a later release's. The others are not affected."""


def check_version(what: str, found: Any, newest: int = VERSION) -> None:
    if type(found) is not int:
        raise Unreadable(f"{what} should have a number as its `version`, and has {found!r}; restore it")
    if found > newest:
        raise Unreadable(f"{what} has format {found}, newer than {newest}; upgrade taktio")


class Format(Struct, frozen=True):
    """The first field of a plan, so it is decoded, and a later one refused, before any unknown class."""

    version: int

    def __post_init__(self) -> None:
        check_version("this workflow run", self.version)
