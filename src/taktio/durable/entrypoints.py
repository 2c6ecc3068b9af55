"""Naming a run's function so that another process can find it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from types import FunctionType, ModuleType
from typing import Any

from taktio.durable.classes import MAINS, SCRIPT
from taktio.durable.codec import Codec
from taktio.durable.describe import digest, name_of
from taktio.durable.errors import NotFound
from taktio.durable.tags import FORMAT_1

_borrowed: set[str] = set()  # The folders that are on `sys.path` only because a run began there.


def locate(function: Callable[..., Any]) -> tuple[str, str | None]:
    """Its name as `module:qualname`, and its module's file. A name with `<` in it cannot be imported."""
    if not isinstance(function, FunctionType):
        return f"<{name_of(function)}>", None
    name = function.__module__ or ""
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None)
    if name == "__main__" or name.startswith(MAINS):
        spec = getattr(module, "__spec__", None)
        name = spec.name if spec is not None and spec.parent else "__main__"  # `python -m package.module`
    script = os.path.abspath(file) if file and file.isprintable() else None
    return f"{name}:{function.__qualname__}", script


def relocated(script: str | None, project: str) -> str | None:
    """Where a script is now: if it is gone, the longest end of its path that exists under `project`."""
    if script is None or os.path.exists(script):
        return script
    parts = script.split("/")
    places = (os.path.join(project, *parts[start:]) for start in range(1, len(parts)))
    return next(filter(os.path.isfile, places), script)


def present_digest(arguments: bytes) -> bytes | None:
    """The digest of a run's recorded arguments as their classes now are: one may have gained a field."""
    try:
        return digest(Codec().decode(arguments))
    except (ValueError, LookupError, TypeError):
        return None


def load(run_id: str, function: str, script: str | None) -> Callable[..., Any]:
    """Import a run's function. This runs code that the store names, so only `resume` does it."""
    advice = f"resume it as it was started, with store.run({run_id!r}, function, *args)"
    if "<" in function:
        raise NotFound(f"run {run_id!r} began in {function}, which cannot be imported; {advice}")
    name, _, path = FORMAT_1.get(function, function).partition(":")
    try:
        found: Any = _script(script or "") if name == "__main__" else _module(name, script)
        for part in path.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, OSError) as error:
        raise NotFound(f"cannot load {function} for run {run_id!r} ({error}); {advice}") from error
    return found  # type: ignore[no-any-return]


def _module(name: str, file: str | None) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        if file is None:
            raise
    with _on_path(_root(name, file)):  # It was on the path of the process that began the run.
        return import_module(name)


def borrowed_file(function: Callable[..., Any]) -> str | None:
    """Its module's file, if that was found only through the path that a run recorded."""
    name = getattr(function, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    return file if file and (name.startswith(SCRIPT) or _root(name, file) in _borrowed) else None


def _root(name: str, file: str) -> str:
    return file.removesuffix("/__init__.py").rsplit("/", name.count(".") + 1)[0]


@contextmanager
def _on_path(folder: str) -> Iterator[None]:
    """It stays there if the block succeeds, for the imports that the code makes later."""
    if is_new := folder not in sys.path:
        sys.path.append(folder)
    try:
        yield
    except BaseException:
        if is_new and folder in sys.path:
            sys.path.remove(folder)
        raise
    if is_new:
        _borrowed.add(folder)


def _script(file: str) -> ModuleType:
    main = sys.modules["__main__"]
    if os.path.abspath(getattr(main, "__file__", "/")) == file:
        return main
    name = SCRIPT + digest(file).hex()  # Not `__main__`, so that its own call of `store.run` is skipped.
    if name not in sys.modules:
        loader = SourceFileLoader(name, file)
        module = module_from_spec(spec_from_loader(name, loader))  # type: ignore[arg-type]
        sys.modules[name] = module
        try:
            with _on_path(os.path.dirname(file)):
                exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, RuntimeError) and "Exec was called" in str(error):
                raise ImportError('put its call of Exec under `if __name__ == "__main__":`') from error
            raise
    return sys.modules[name]
