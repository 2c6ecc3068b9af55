"""What clients, workflows and activities say to each other. It is kept in histories, so it is a format.

Each message is one MessagePack payload. A program's values stand inside, as the journal's codec wrote them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from taktio.durable import Budget, Unrecordable, Wait
from taktio.durable.run import FORMAT, Codec, Key, NestedRecord, Spending, Status

T = TypeVar("T")

WORKFLOW, GUARD = "taktio.run", "taktio.guard"
CLAIM, PERFORM, CANCEL = "taktio.claim", "taktio.perform", "taktio.cancel"  # Activities
STOP_CHILD, STOP_ORPHAN = "taktio.stop_child", "taktio.stop_orphan"
KEEP_PAGE, FETCH_PAGE = "taktio.keep_page", "taktio.fetch_page"
ANSWER, STOP, RESUME, PROGRESS = "answer", "stop", "resume", "progress"  # Signals
TURNS, STEPS, ENDED, NESTED, PATCHES = "turns", "steps", "ended", "nested", "patches"  # Queries
MEMO = "taktio"
# Before a function's name. An earlier taktio refuses to load a name with `<` in it, and quotes that name.
FORMAT_MARK = "<format 2, which needs a later taktio>"

# Each is a margin short of the limit that Temporal has by default, and Temporal Cloud for good.
PAYLOAD_BYTES_MAX = 2_000_000  # 2 MiB
HISTORY_EVENTS_MAX = 48_000  # 51,200
HISTORY_BYTES_MAX = 40 << 20  # 50 MiB
SIGNALS_MAX = 9_000  # 10,000
IN_FLIGHT_MAX = 500  # 2,000 activities, and to cancel a step takes one more.
OPEN_STEPS_MAX = 10_000  # 4 MiB for all the commands of one workflow task.

# How much an execution takes on before it continues as new. With steps in flight, it is half as much again.
CONTINUE_EVENTS = 10_000
CONTINUE_BYTES = 4 << 20
CONTINUE_SIGNALS = 3_000
LAST_SIGNAL_BYTES_MAX = 64_000  # They share a payload with the run's arguments.
CARRIED_BYTES_MAX = 20 << 20  # A history larger than this has no room for a copy of its records.
VALUE_BYTES_MAX = 100 << 20  # A worker holds all of a run's results, however well they compress.


class Start(Struct, frozen=True):
    """The workflow's input. With `host`, the run is bound to that machine from its first step."""

    function: str
    script: str | None
    arguments: bytes
    digest: bytes
    budget: Budget
    salt: bytes
    host: str | None = None
    takes_id: bool = False  # Whether the run's id goes before the arguments, which a Schedule cannot vary.
    continue_after: int = CONTINUE_EVENTS
    continuation: Continuation | None = None

    @property
    def name(self) -> str:
        return self.function.removeprefix(FORMAT_MARK)

    @property
    def format(self) -> int:
        return FORMAT if self.function.startswith(FORMAT_MARK) else 1

    @property
    def is_old_history(self) -> bool:
        """Whether the release of format 1 may have written part of this execution's history."""
        return self.format == 1 and self.continuation is None


class Totals(Struct, frozen=True, array_like=True):
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    unpriced: bool = False  # Whether a call had no known price.

    @classmethod
    def of(cls, spending: Spending) -> Totals:
        return cls(spending.steps, spending.tokens, spending.cost, spending.is_unpriced)

    def bring_up(self, spending: Spending) -> None:
        spending.steps, spending.tokens = max(spending.steps, self.steps), max(spending.tokens, self.tokens)
        spending.cost, spending.is_unpriced = (
            max(spending.cost, self.cost),
            spending.is_unpriced or self.unpriced,
        )


class Summary(Struct, frozen=True):
    """The workflow's memo: all that can be known of a run while no worker is up."""

    function: str
    digest: bytes
    budget: Budget
    status: Status = "running"
    reason: str = ""
    updated: float = 0.0
    seconds: float = 0.0
    spent: Totals = Totals()
    waiting: tuple[Wait, ...] = ()
    marks: dict[int, bytes] = {}  # By step: what an answer must quote.
    timer: float | None = None  # When the earliest sleep ends.
    is_refused: bool = False  # Whether it waits to be run again, since a worker could not load it.
    is_continuing: bool = False  # Whether it is on its way to a new execution.
    created: float | None = None  # If that was in an earlier execution.


class Home(Struct, frozen=True):
    """A worker process, which alone polls `queue`. If `problem` is set, it cannot serve the run."""

    queue: str
    host: str
    heartbeat_timeout: float
    problem: str = ""


class Continuation(Struct, frozen=True):
    """How the last execution left a run. Its records are in that one's history, in so many `pages`."""

    previous: str
    pages: int
    created: float
    seconds: float
    spent: Totals
    era: int
    home: Home | None
    signals: tuple[tuple[str, bytes], ...] = ()  # Those that came after the last page.


class Ticket(Struct, frozen=True, array_like=True):
    """Names one start of a step. The operation itself never travels: the worker has the program."""

    number: int
    start: int
    label: str
    digest: bytes
    key: str
    budget: Budget
    spent: Totals
    oldest: int  # The first step still open: a worker may forget the outcomes of those before it.
    era: int  # How often the program has been rewound, after which step numbers are used again.
    attempt: int = 1
    origin: int = 0  # The step that was its first try.
    has_records: bool = False  # Of what earlier starts and tries did inside it.
    first_execution: str = ""  # Which names the run to its worker, however often it continues as new.


class Report(Struct, frozen=True, array_like=True):
    """What came of a ticket. It is "lost" if the worker shut down, and "refused" if it never began.

    If it is "parked", waiting for a person inside the step, `value` is its deadline.
    """

    outcome: Literal["ok", "error", "cancelled", "over_budget", "lost", "refused", "parked", "stopped"]
    value: bytes = b""
    spent: Totals = Totals()
    digest: bytes = b""  # Of a model call, so that a replay knows how it was worded.
    abandoned: tuple[Child, ...] = ()  # Those that the step gave up waiting for, as on a timeout.


class Child(Struct, frozen=True, array_like=True):
    """A run that a step has started, on any server."""

    address: str
    namespace: str
    run_id: str


class StepProgress(Struct, frozen=True, array_like=True):
    """What a step in flight has spent so far, what a child run of it waits for, and one that it starts."""

    number: int
    start: int
    spent: Totals
    waiting: tuple[Wait, ...] = ()
    child: Child | None = None
    nested: tuple[NestedRecord, ...] = ()
    ended: tuple[Child, ...] = ()  # Its children that need no guard any more.


def pack(message: object) -> bytes:
    return msgspec.msgpack.encode(message)


def unpack(data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=kind)


def pages(
    items: Iterable[T],
    most: int = PAYLOAD_BYTES_MAX,
    weigh: Callable[[T], int] = lambda item: len(pack(item)),
) -> Iterator[list[T]]:
    """As many at a time as weigh `most`, and one at least. No items make one empty page."""
    page: list[T] = []
    size = 0
    for item in items:
        size += (weight := weigh(item))
        if page and size > most:
            yield page
            page, size = [], weight
        page.append(item)
    yield page


def encode(codec: Codec, value: object) -> bytes:
    data = codec.encode(value)
    check_size(data)
    return data


def check_size(data: bytes) -> None:
    if len(data) > PAYLOAD_BYTES_MAX:
        raise Unrecordable(
            f"a value of {len(data):,} bytes is past Temporal's limit of {PAYLOAD_BYTES_MAX:,}; "
            "put it in a file or a bucket, and pass its name"
        )


def host_queue(task_queue: str, host: str) -> str:
    return f"{task_queue}@{host}"


class GivenKey(Key):
    """A ticket's key, which has been hashed already."""

    def __str__(self) -> str:
        return str(self.parts[0])
