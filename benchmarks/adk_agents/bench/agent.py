"""google-adk's side of the benchmark: an agent that yields one event."""

import json

from google.adk.agents import BaseAgent
from google.adk.events import Event
from google.genai import types

from benchmarks.recorder import recorder


class Acknowledge(BaseAgent):
    async def _run_async_impl(self, ctx):
        recorder.reached(json.loads(ctx.user_content.parts[0].text))
        content = types.Content(role="model", parts=[types.Part(text="ok")])
        yield Event(author=self.name, invocation_id=ctx.invocation_id, content=content)
        recorder.completed += 1


root_agent = Acknowledge(name="bench")
