"""Real google-adk agents, on a model that needs no network."""

from google.adk.agents import LlmAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool
from google.genai import types

from trio_ambient.integrations.adk import AdkInvoker

__all__ = ["LongRunningFunctionTool", "invoker", "team"]


class Scripted(BaseLlm):
    replies: list

    async def generate_content_async(self, llm_request, stream=False):
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        part = {"text": reply} if isinstance(reply, str) else {"function_call": reply}
        usage = {"prompt_token_count": 3, "candidates_token_count": 2, "thoughts_token_count": 4}
        yield LlmResponse(content=types.Content(role="model", parts=[part]), usage_metadata=usage)


def invoker(replies, *, tools=(), resumable_team=False, **compaction):
    agent = LlmAgent(name="bot", model=Scripted(model="scripted", replies=replies), tools=[*tools])
    app = App(name="app", root_agent=agent)
    if compaction:
        app.events_compaction_config = EventsCompactionConfig(**compaction)
    if resumable_team:
        team = SequentialAgent(name="team", sub_agents=[agent])
        resumable = ResumabilityConfig(is_resumable=True)
        app = App(name="app", root_agent=team, resumability_config=resumable)
    runner = InMemoryRunner(app=app)
    return AdkInvoker(runner), runner


def team(*scripts, resumable):
    steps = [
        LlmAgent(name=f"step{number}", model=Scripted(model="scripted", replies=replies))
        for number, replies in enumerate(scripts)
    ]
    app = App(
        name="app",
        root_agent=SequentialAgent(name="team", sub_agents=steps),
        resumability_config=ResumabilityConfig(is_resumable=resumable),
    )
    runner = InMemoryRunner(app=app)
    return AdkInvoker(runner), runner
