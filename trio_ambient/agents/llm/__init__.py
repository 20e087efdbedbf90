"""The agent that asks a model, and its tools."""

from .agent import LlmAgent
from .fallback import Fallback
from .function_tool import FunctionTool
from .model import Model, ModelRequest
from .tools import Tool, ToolContext, ToolError

__all__ = [
    "Fallback",
    "FunctionTool",
    "LlmAgent",
    "Model",
    "ModelRequest",
    "Tool",
    "ToolContext",
    "ToolError",
]
