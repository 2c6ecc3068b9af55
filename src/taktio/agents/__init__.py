"""Models, tools and agents, as operations."""

from taktio.agents.ask import Ask
from taktio.agents.errors import (
    ContextOverflow,
    InvalidOutput,
    ModelError,
    PermanentError,
    RateLimited,
    TransientError,
    TruncatedStream,
)
from taktio.agents.messages import Message, Prices, Reply, ToolCall, ToolResult, Usage
from taktio.agents.mock import Mock
from taktio.agents.permission import Permission
from taktio.agents.provider import Provider
from taktio.agents.tools import CallTool, Tool, ToolError, tool

__all__ = [
    "Ask",
    "CallTool",
    "ContextOverflow",
    "InvalidOutput",
    "Message",
    "Mock",
    "ModelError",
    "PermanentError",
    "Permission",
    "Prices",
    "Provider",
    "RateLimited",
    "Reply",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "TransientError",
    "TruncatedStream",
    "Usage",
    "tool",
]
