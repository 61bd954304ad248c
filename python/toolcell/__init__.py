"""Run a model's Python script in a kernel-confined cell, with checked calls to your tools."""

from toolcell._errors import ConnectionLostError, RefusedError, ToolcellError
from toolcell._result import Result
from toolcell._sandbox import AsyncSandbox, Sandbox
from toolcell._tools import Tool

__all__ = ["AsyncSandbox", "ConnectionLostError", "RefusedError", "Result", "Sandbox", "Tool", "ToolcellError"]
