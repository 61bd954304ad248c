"""Run a model's Python script in a kernel-confined cell, with checked calls to your tools."""

from toolcell._dispatch import current_trace_id
from toolcell._errors import (
    BusyError,
    ConnectionLostError,
    RefusedError,
    SessionEndedError,
    ToolcellError,
    ToolDenied,
    ToolError,
)
from toolcell._result import Result
from toolcell._sandbox import AsyncSandbox, Sandbox
from toolcell._session import AsyncSession, Session
from toolcell._tools import Tool

__all__ = [
    "AsyncSandbox",
    "AsyncSession",
    "BusyError",
    "ConnectionLostError",
    "RefusedError",
    "Result",
    "Sandbox",
    "Session",
    "SessionEndedError",
    "Tool",
    "ToolDenied",
    "ToolError",
    "ToolcellError",
    "current_trace_id",
]
