"""The tool with which a model hands its turn to a sub-agent."""

from collections.abc import Mapping
from typing import Any

from ..agent import Agent
from .tools import Tool, ToolContext


class TransferTool(Tool):
    def __init__(self, agents: tuple[Agent, ...]) -> None:
        choices = "".join(f"\n- {agent.name}: {agent.description}" for agent in agents)
        agent_name = {"type": "string", "enum": [agent.name for agent in agents]}
        super().__init__(
            "transfer_to_agent",
            f"Hand the conversation to the agent that is best suited to it:{choices}",
            {
                "type": "object",
                "properties": {"agent_name": agent_name},
                "required": ["agent_name"],
            },
        )

    async def call(self, args: Mapping[str, Any], ctx: ToolContext) -> Mapping[str, Any]:
        """It never waits, so cancellation does not affect it."""
        ctx.transfer_to_agent(args.get("agent_name", ""))
        return {"result": "transferred"}
