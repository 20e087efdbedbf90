"""Agents, their context, and the runner."""

from .agent import Agent, FunctionAgent
from .context import Context
from .runner import AgentInvoker, Runner

__all__ = ["Agent", "AgentInvoker", "Context", "FunctionAgent", "Runner"]
