"""What every program in this process is waiting on.

Nothing is tracked beforehand, so there is nothing to switch on and no cost: the suspended coroutines
are found through the garbage collector, and each is followed down its chain of awaits.
"""

from __future__ import annotations

import gc
import inspect
import signal
import sys
import sysconfig
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple, TextIO

from taktio import Channel, Event, Lock, Op, Semaphore, TaskGroup, Token, gather, race, shield
from taktio.observe.describing import describe

_RUNTIMES = {"taktio", "trio", "anyio", "outcome", "uvloop"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_JOINS = {function.__code__: function.__name__ for function in (gather, race, shield)}
_SYNCHRONISERS = (Channel, Event, Lock, Semaphore, TaskGroup)
_WRAPPERS = {"coroutine_wrapper", "async_generator_asend", "async_generator_athrow", "anext_awaitable"}
_SHOWN = ("file.path", "server.address", "taktio.seconds")


class _WaitSite(NamedTuple):
    on: tuple[str, ...]  # Outermost first.
    frames: tuple[tuple[str, int, str], ...]


def dump(file: TextIO | None = None) -> None:
    """Write what each program is waiting on, and the user's frames that led there.

    Call it from any thread. Programs that wait on the same thing at the same place are counted together.

    Args:
        file: Where to write, if not to standard error.
    """
    waits = Counter(wait for root in _roots() if (wait := _wait_of(root)).on)
    lines = [f"taktio: {_programs(waits.total())} waiting\n"]
    for wait, programs in sorted(waits.most_common(), key=lambda entry: not entry[0].frames):
        lines.append(f"\n{_programs(programs)} waiting on {' > '.join(wait.on)}\n")
        lines += traceback.format_list([traceback.FrameSummary(*frame) for frame in wait.frames])
    file = file or sys.stderr
    file.write("".join(lines))
    file.flush()


def dump_on(number: int = signal.SIGUSR1) -> None:
    """From now on, `dump` whenever this process gets the signal `number`. Call it on the main thread."""

    def handler(*_: object) -> None:
        with suppress(OSError, RuntimeError):  # It may have interrupted a write to the same stream.
            dump()

    signal.signal(number, handler)


def _programs(count: int) -> str:
    return "1 program" if count == 1 else f"{count} programs"


def _roots() -> list[Any]:
    suspended = [found for found in gc.get_objects() if type(found) is CoroutineType and found.cr_suspended]
    awaited = {id(link) for coroutine in suspended for link in _chain(coroutine.cr_await)}
    return [coroutine for coroutine in suspended if id(coroutine) not in awaited]


def _chain(link: Any) -> Iterator[Any]:
    while link is not None:
        yield link
        if type(link).__name__ in _WRAPPERS:
            link = next(iter(gc.get_referents(link)), None)  # No attribute gives what they wrap.
        else:
            link = _part(link, "cr_await", "ag_await", "gi_yieldfrom")


def _part(link: Any, *names: str) -> Any:
    return next((getattr(link, name) for name in names if hasattr(link, name)), None)


def _wait_of(root: Any) -> _WaitSite:
    on: list[str] = []
    frames = []
    seen = set()
    foreign = ""  # What asyncio or trio was asked for, in case it leads to nothing of ours.
    for link in _chain(root):
        subject, frame = link, None
        if isinstance(link, CoroutineType | AsyncGeneratorType | GeneratorType):
            frame = _part(link, "cr_frame", "ag_frame", "gi_frame")
        if frame is not None:
            code = frame.f_code
            subject = frame.f_locals.get("self") if code.co_flags & inspect.CO_COROUTINE else None
            if _is_users(frame):
                frames.append((code.co_filename, frame.f_lineno, code.co_name))
                foreign = ""
            elif code in _JOINS:
                on.append(_JOINS[code])
            else:
                foreign = foreign or f"{_package(frame)}'s {code.co_qualname}"
        subject = subject.op if isinstance(subject, Token) else subject
        if id(subject) not in seen and (label := _label(subject)):
            seen.add(id(subject))
            on.append(label)
    if frames and not on:
        on.append(foreign or "a future")
    return _WaitSite(tuple(on), tuple(frames))


def _label(subject: object) -> str:
    if isinstance(subject, _SYNCHRONISERS):
        return type(subject).__name__
    if not isinstance(subject, Op) or type(subject).__module__ in (Op.__module__, gather.__module__):
        return ""
    about = describe(subject)
    label = " ".join([about["name"], *(str(about[name]) for name in _SHOWN if name in about)])
    return label if label.isprintable() else ascii(label)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    package = _package(frame)
    standard = package in sys.stdlib_module_names and frame.f_code.co_filename.startswith(_STANDARD_LIBRARY)
    return not standard and package not in _RUNTIMES
