"""See what programs do: a token log, a dump of their waits, OpenTelemetry spans, and a timeline.

The layers above may also use what `observers` and `spans` list in `__all__`.
"""

from taktio.observe.describing import describe
from taktio.observe.observers import section
from taktio.observe.otel import traced
from taktio.observe.spans import Span, read_log
from taktio.observe.timelines import timeline
from taktio.observe.tokenlog import logged
from taktio.observe.waits import dump, dump_on

__all__ = ["Span", "describe", "dump", "dump_on", "logged", "read_log", "section", "timeline", "traced"]
