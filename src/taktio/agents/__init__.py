"""Models, tools and agents, as operations."""

from taktio.agents.agent import Agent, AgentResult
from taktio.agents.ask import Ask
from taktio.agents.errors import (
    ContextOverflow,
    InvalidOutput,
    ModelError,
    PermanentError,
    RateLimited,
    TransientError,
    TruncatedStream,
    TurnLimit,
)
from taktio.agents.mcp import MCPServer
from taktio.agents.messages import Message, Prices, Reply, ToolCall, ToolResult, Usage
from taktio.agents.permission import Permission
from taktio.agents.providers import Mock, Provider
from taktio.agents.providers.anthropic import Anthropic
from taktio.agents.providers.claude import ClaudeCode
from taktio.agents.providers.codex import Codex
from taktio.agents.providers.command import Command
from taktio.agents.providers.openai import OpenAI
from taktio.agents.tools import CallTool, Tool, ToolError, tool

__all__ = [
    "Agent",
    "AgentResult",
    "Anthropic",
    "Ask",
    "CallTool",
    "ClaudeCode",
    "Codex",
    "Command",
    "ContextOverflow",
    "InvalidOutput",
    "MCPServer",
    "Message",
    "Mock",
    "ModelError",
    "OpenAI",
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
    "TurnLimit",
    "Usage",
    "tool",
]
