"""One session with an agent, and ways to look at what was said."""

from trio_ambient import Content, FunctionCall, FunctionResponse, Part, Runner


class Chat:
    def __init__(self, agent, sessions=None):
        self.runner = Runner(agent, app_name="app", sessions=sessions)
        self.events = []

    async def say(self, content="hello", *, turn=None):
        """Take a turn, and return its whole events. `events` has the partial ones too."""
        self.events = []

        async def keep(event):
            self.events.append(event)

        await self.runner.invoke("user", "session", content, emit=keep, invocation_id=turn)
        return [event for event in self.events if not event.partial]

    async def session(self):
        return await self.runner.sessions.get("app", "user", "session")


def call(tool, id=None, /, **args):
    return FunctionCall(tool, args, id)


def answer(id, **response):
    return Content("user", [Part(function_response=FunctionResponse(response=response, id=id))])


def transcript(request):
    """Each message as its role, then each part: text, `name()` for a call, or a response."""
    return [(content.role, *map(_brief, content.parts)) for content in request.contents]


def _brief(part):
    if part.function_call:
        return f"{part.function_call.name}()"
    return part.function_response.response if part.function_response else part.text


def texts(events):
    return [event.content_text() for event in events if event.content_text()]


def assert_well_formed(request):
    """What every provider demands of a history."""
    roles = [content.role for content in request.contents]
    assert roles == ["user", "model"] * (len(roles) // 2) + ["user"]
    open_calls, seen = [], []
    for content in request.contents:
        assert content.parts
        responses = [p.function_response for p in content.parts[: len(open_calls)]]
        assert [response and response.id for response in responses] == open_calls
        assert not any(p.function_response for p in content.parts[len(open_calls) :])
        open_calls = [p.function_call.id for p in content.parts if p.function_call]
        seen += open_calls
    assert len(seen) == len(set(seen))
