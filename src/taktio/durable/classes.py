"""Classes in a journal: their names, finding them again, and taking their objects apart and back together.

Nothing is called merely because it is named. A class must belong to a package that is loaded already, and to
the family that was recorded. Other libraries' classes are known by their names, so none is imported.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache, reduce
from importlib import import_module
from operator import attrgetter, call, methodcaller, or_
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from taktio.durable import tags
from taktio.durable.describe import attributes, fields_of, is_text_like, lineage_of, note_gained

SCRIPT = "__taktio_main__"  # The start of the name of a script that was loaded to resume a run.
MAINS = SCRIPT, "__mp_main__"  # Other names of `__main__`. The second is in a worker of `multiprocessing`.

_EXTENSIBLE = str, int, float, bytes, list, dict, set, frozenset
_IS_HEAP_TYPE = 1 << 9


def stored_name(cls: type) -> str:
    if tags.is_own(cls):
        return tags.tag_of(cls)
    module = str(cls.__module__)
    return f"{'__main__' if module.startswith(MAINS) else module}:{cls.__qualname__}"


class Classes:
    """Finds classes by their stored names. `main` is the module that stands for `__main__`."""

    def __init__(self, main: str) -> None:
        self._main = main if main.startswith(SCRIPT) else "__main__"
        self._known: dict[str, type] = {"builtins:NoneType": NoneType}

    def name(self, cls: type) -> str:
        name = stored_name(cls)
        self._known[name] = cls
        return name

    def parameters(self, cls: type) -> list[Any] | None:
        """A generic pydantic model's origin and parameters. Its class is made on demand, under no name."""
        generic = getattr(cls, "__pydantic_generic_metadata__", None)
        if not (generic and generic["origin"]):
            return None
        return [self.name(generic["origin"]), *map(self._spelled, generic["args"])]

    def find(self, name: str, parameters: list[Any] | None = None) -> type | None:
        if name not in self._known:
            if ":" not in (tag := tags.modernised(name)):  # A history on Temporal cannot be migrated.
                return tags.tagged(tag)
            found = self._generic(name, parameters) if "[" in name else self._in_module(name)
            if found is None:
                return None
            self._known[name] = found
        return self._known[name]

    def _in_module(self, name: str) -> type | None:
        module, _, path = name.partition(":")
        found: Any = _module(self._main if module == "__main__" else module)
        if found is None:
            return None
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)  # `getattr` may import.
        return found if isinstance(found, type) else _newest_class(name)

    def _generic(self, name: str, parameters: list[Any] | None) -> type | None:
        origin: Any = self.find(parameters[0] if parameters else name.partition("[")[0])
        if parameters and hasattr(origin, "__pydantic_generic_metadata__"):
            with suppress(TypeError):
                return origin[tuple(map(self._annotation, parameters[1:]))]  # type: ignore[no-any-return]
        return origin  # type: ignore[no-any-return]

    def _spelled(self, annotation: Any) -> Any:
        if (origin := get_origin(annotation)) in (Union, UnionType):
            return ["|", *map(self._spelled, get_args(annotation))]
        if origin in (list, dict, set, frozenset, tuple):
            return [self.name(origin), *map(self._spelled, get_args(annotation))]
        if isinstance(annotation, type):
            return {self.name(annotation): self.parameters(annotation)}
        return "..." if annotation is ... else None

    def _annotation(self, spelled: Any) -> Any:
        if isinstance(spelled, dict):
            return self.find(*next(iter(spelled.items()))) or Any
        if not isinstance(spelled, list):
            return ... if spelled else Any
        head, parts = spelled[0], tuple(map(self._annotation, spelled[1:]))
        origin: Any = head != "|" and self.find(head)
        return origin[parts] if origin in (list, dict, set, frozenset, tuple) else reduce(or_, parts)


def _module(name: str) -> Any:
    """A package that is loaded may load its parts only on demand, as openai does."""
    package, *parts = name.split(".")
    if name not in sys.modules and package in sys.modules and "__main__" not in parts:
        with suppress(ImportError):
            import_module(name)
    return sys.modules.get(name)


def _newest_class(name: str) -> type | None:
    """For a class that was made inside a function."""
    path = name.partition(":")[2]
    classes, seen, newest = [object], set(), None
    for cls in classes:
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                classes.append(child)
                if (
                    child.__qualname__ == path
                    and stored_name(child) == name
                    and "__is_stand_in__" not in vars(child)
                ):
                    newest = child
    return newest


@lru_cache(maxsize=1024)
def family_of(cls: Any) -> str | None:
    """How its objects are taken apart. None if they cannot be."""
    if issubclass(cls, Enum):
        return "enum"
    if issubclass(cls, msgspec.Struct):
        return "struct"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if is_text_like(cls):
        return "text"
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        return "record"
    if hasattr(cls, "__pydantic_fields_set__"):
        return "pydantic"
    if lineage_of(cls) & {("pydantic", "SecretStr"), ("pydantic", "SecretBytes")}:
        return "secret"
    return "subclass" if _built_in_base(cls) in _EXTENSIBLE else None


def _built_in_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if not base.__flags__ & _IS_HEAP_TYPE)


def _subclass_parts(value: Any) -> list[Any]:
    base = _built_in_base(type(value))
    return [str.__str__(value) if base is str else base(value), attributes(value)]


def _subclass(cls: Any, parts: list[Any]) -> Any:
    base = _built_in_base(cls)
    value = base.__new__(cls, parts[0])
    if base in (list, dict, set):
        base.__init__(value, parts[0])
    return with_attributes(value, parts[1])


def with_attributes(value: Any, held: dict[str, Any]) -> Any:
    for name, item in held.items():
        object.__setattr__(value, name, item)
    return value


def _model(cls: Any, state: dict[str, Any]) -> Any:
    held, private = state["__dict__"], state.get("__pydantic_private__") or {}
    if not (held.keys() >= cls.model_fields.keys() and private.keys() >= cls.__private_attributes__.keys()):
        filled = cls.model_construct(**held)
        state["__dict__"] = vars(filled) | held
        state["__pydantic_private__"] = (filled.__pydantic_private__ or {}) | private or None
    value = object.__new__(cls)
    value.__setstate__(state)
    if gained := vars(value).keys() - held.keys():
        note_gained(value, [name for name in gained if _varies(cls.model_fields[name].default_factory)])
    return value


def _record(cls: Any, held: dict[str, Any]) -> Any:
    value, varying = with_attributes(object.__new__(cls), held), []
    for name, default, make in fields_of(cls):
        if name not in held and make is not dataclasses.MISSING:
            object.__setattr__(value, name, make(value) if getattr(default, "takes_self", False) else make())
            varying += [name] * _varies(make)
        elif name not in held and default is not dataclasses.MISSING and type(default).__name__ != "_Nothing":
            object.__setattr__(value, name, default)
    if varying:
        note_gained(value, varying)
    return value


def _varies(factory: Any) -> bool:
    return factory not in (None, list, dict, set)


# Family: (an object's contents, the object from its class and those). A field gained since gets its default.
FAMILIES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "struct": (msgspec.structs.asdict, lambda cls, fields: cls(**fields)),
    "namedtuple": (methodcaller("_asdict"), lambda cls, fields: cls(**fields)),
    "enum": (attrgetter("value"), call),
    "text": (str, call),
    "secret": (methodcaller("get_secret_value"), call),
    "pydantic": (methodcaller("__getstate__"), _model),
    "record": (attributes, _record),
    "subclass": (_subclass_parts, _subclass),
}
