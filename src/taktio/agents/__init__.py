"""Models, tools and agents, as operations."""

from taktio._guard import Sandbox
from taktio.agents.agent import Agent, AgentEvent, AgentResult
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
    Unfinished,
)
from taktio.agents.events import AgentStream, ReasoningDelta, Restart, TextDelta, ToolFinished
from taktio.agents.mcp import MCPServer
from taktio.agents.messages import Media, Message, Native, Part, Reasoning, Reply, ToolCall, ToolResult, Usage
from taktio.agents.permission import Permission
from taktio.agents.pricing import Prices
from taktio.agents.providers import Effort, Mock, Provider
from taktio.agents.providers.acp import ACPAgent
from taktio.agents.providers.anthropic import Anthropic
from taktio.agents.providers.claude import ClaudeCode
from taktio.agents.providers.codex import Codex
from taktio.agents.providers.command import Command
from taktio.agents.providers.openai import OpenAI
from taktio.agents.tools import ApprovalNeeded, CallTool, Deps, Tool, ToolApproval, ToolError, tool

__all__ = [
    "ACPAgent",
    "Agent",
    "AgentEvent",
    "AgentResult",
    "AgentStream",
    "Anthropic",
    "ApprovalNeeded",
    "Ask",
    "CallTool",
    "ClaudeCode",
    "Codex",
    "Command",
    "ContextOverflow",
    "Deps",
    "Effort",
    "InvalidOutput",
    "MCPServer",
    "Media",
    "Message",
    "Mock",
    "ModelError",
    "Native",
    "OpenAI",
    "Part",
    "PermanentError",
    "Permission",
    "Prices",
    "Provider",
    "RateLimited",
    "Reasoning",
    "ReasoningDelta",
    "Reply",
    "Restart",
    "Sandbox",
    "TextDelta",
    "Tool",
    "ToolApproval",
    "ToolCall",
    "ToolError",
    "ToolFinished",
    "ToolResult",
    "TransientError",
    "TruncatedStream",
    "TurnLimit",
    "Unfinished",
    "Usage",
    "tool",
]
