"""The terminal: a line for each event of a run, a live line for each run, and what a person types."""

import sys
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from taktio import handle
from taktio.agents import Ask, CallTool, Reply, ToolResult
from taktio.cli.terminal import dollars, duration, one_line, safe, say, tell
from taktio.workflows.folder import EventsLogged, LogEvent

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

T = TypeVar("T")
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


def spending(tokens: int, cost: float | None) -> list[str]:
    return [f"{tokens:,} tokens", *([] if cost is None else [dollars(cost)])]


class View:
    """Progress goes to standard output, unless that is kept for JSON."""

    def __init__(self, *, quiet: bool, as_json: bool) -> None:
        self.quiet = quiet
        self._stream = sys.stderr if as_json else sys.stdout
        self._rows: list[_Row] = []
        self._live: Live | None = None

    def line(self, text: str, style: str = "") -> None:
        if self._live is not None:
            self._live.console.print(safe(text), style=style, markup=False, emoji=False, soft_wrap=True)
        else:
            say(text, self._stream)

    @contextmanager
    def showing(self) -> Iterator[None]:
        if self.quiet or not self._stream.isatty():
            yield
            return
        from rich.console import Console
        from rich.live import Live

        console = Console(file=self._stream, highlight=False)
        self._live = Live(
            console=console,
            get_renderable=self._render,
            refresh_per_second=8,
            transient=True,
            redirect_stdout=False,
        )
        try:
            with self._live:
                yield
        finally:
            self._live = None

    async def follow(self, program: Awaitable[T], *, label: str = "", since: float | None = None) -> T:
        row = _Row(self, label, time.monotonic() if since is None else since)
        handlers: dict[Any, Any] = {EventsLogged: row.hear}
        if self._live is not None:
            handlers |= {Ask: row.ask, CallTool: row.use_tool}
        self._rows.append(row)
        try:
            return await handle(program, handlers)
        finally:
            self._rows.remove(row)

    def _render(self) -> "RenderableType":
        from rich.text import Text

        mark = (
            _SPINNER[int(time.monotonic() * 8) % len(_SPINNER)]
            if "utf" in self._stream.encoding.lower()
            else "*"
        )
        lines = "\n".join(f"{mark} {one_line(row.status())}" for row in list(self._rows))
        return Text(lines, style="cyan", no_wrap=True, overflow="ellipsis")


@dataclass
class _Row:
    view: View
    label: str
    since: float
    step: str = "starting"
    doing: str = ""
    tokens: int = 0
    cost: float | None = None
    began: dict[str, float] = field(default_factory=dict)

    def status(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self.since), 60)
        parts = [
            self.label,
            self.step,
            f"{minutes}:{seconds:02}",
            *spending(self.tokens, self.cost),
            self.doing,
        ]
        return " | ".join(filter(None, parts))

    async def ask(self, ask: Ask[Any]) -> Reply[Any]:
        def said(text: str) -> None:
            self.doing = (self.doing + text).rpartition("\n")[2][-60:]

        self.doing = f"{ask.name}: " if ask.provider.runs_tools else ask.name
        if ask.provider.runs_tools:  # One such call can take many minutes.
            ask.on_text = said
        reply = await ask
        self.tokens += reply.usage.total_tokens
        self.cost = self.cost if reply.cost is None else (self.cost or 0) + reply.cost
        return reply

    async def use_tool(self, op: CallTool) -> ToolResult:
        self.doing = f"{op.tool.name} {op.call.arguments[:60]}"
        return await op

    def hear(self, op: EventsLogged) -> None:
        for event in op.events:
            if "tokens" in event:
                self.tokens, self.cost = event["tokens"], event["cost"]
            for warning in [
                *event.get("warnings", ()),
                *([event["text"]] if event["type"] == "warning" else []),
            ]:
                tell(f"warning: {warning}")
            if (found := self._describe(event)) and not self.view.quiet:
                text = found[0] if len(found[0]) <= 400 else f"{found[0][:400]}..."
                self.view.line(f"{self.label}  " * bool(self.label) + text.replace("\n", " "), found[1])

    def _took(self, event: LogEvent) -> str:
        began = self.began.pop(event["step"], None)
        return "" if began is None else f" ({duration(time.monotonic() - began)})"

    def _describe(self, event: LogEvent) -> tuple[str, str] | None:
        match event:
            case {"type": "workflow_start", "workflow": name, "run_id": run_id}:
                return f"Running {name} as {run_id}", "dim"
            case {"type": "step_start", "step": step, "iteration": number, "max_steps": most}:
                self.step = f"[{number}/{most}] {step}" if most else f"[{number}] {step}"
                self.began[step] = time.monotonic()
                return self.step, "bold"
            case {"type": "agent_call", "step": step} if self.step == "starting":  # The run was resumed.
                self.step = step
            case {"type": "substep_start", "step": step}:
                self.began[step] = time.monotonic()
            case {"type": "step_complete" | "substep_complete", "step": step, "error": str()}:
                return f"  {step}: failed{self._took(event)}", "red"
            case {"type": "step_complete" | "substep_complete", "step": step, "condition": str(condition)}:
                return f"  {step}: {condition}{self._took(event)}", "green"
            case {"type": "effect", "effect": effect, "success": success}:
                how = "done" if success else event.get("error", "it is queued already")
                return f"  {effect}: {how}", "dim" if success else "yellow"
            case {"type": "report", "name": name}:
                return f"  wrote {name}", "dim"
            case {"type": "gate_start", "gate": gate}:
                self.doing = f"gate {gate}"
            case {"type": "gate_complete", "gate": gate, "failure": failure}:
                return (
                    (f"  gate {gate} failed: {failure}", "red")
                    if failure
                    else (f"  gate {gate} passed", "dim")
                )
            case {"type": "call_complete", "step": step, "result": result}:
                return f"  {step}: {result}", "red" if event["error"] else "green"
            case {"type": "rate_limited" | "provider_error", "seconds": seconds, "error": error}:
                self.doing = "waiting to try again"
                return (
                    f"  {event['type'].replace('_', ' ')}; trying again in {duration(seconds)}: {error}",
                    "yellow",
                )
            case {"type": "provider_switch", "provider": provider}:
                return f"  {provider} is rate limited; trying the next provider", "yellow"
        return None


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def read_line(prompt: str) -> str | None:
    """None at the end of input. A paste of many lines comes as one."""
    if not (at_terminal() and sys.stdout.isatty()):
        print(prompt if at_terminal() else "", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        return line.removeprefix("\ufeff").strip() if line else None
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")
    try:
        return input(prompt).strip()
    except EOFError:
        tell()
        return None


def choose(question: str, options: Sequence[str], default: str | None = None) -> str | None:
    """An option by its number, its name or the start of that. None at the end of input."""
    while (
        typed := read_line(f"{one_line(question)}{f' [{one_line(default)}]' if default else ''}: ")
    ) is not None:
        if not typed:
            return default
        if typed.isdecimal() and len(typed) < 9 and 1 <= int(typed) <= len(options):
            return options[int(typed) - 1]
        fitting = [name for name in options if name.lower().startswith(typed.lower())]
        if typed in options or len(fitting) == 1:
            return typed if typed in options else fitting[0]
        tell(f"Type one of: {', '.join(options)}")
    return None
