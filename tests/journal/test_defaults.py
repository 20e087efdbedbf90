"""A default that a class generates is the same in every replay."""

from dataclasses import dataclass, field, make_dataclass
from datetime import date, timedelta
from itertools import count
from pathlib import Path
from typing import NewType
from uuid import UUID, uuid4

import attrs
import pytest

from trio_ambient import FailRun, FunctionCall, FunctionTool, LlmAgent, Retry, Runner, current_run
from trio_ambient.testing import ScriptedModel

from .system import Log, System


@dataclass
class Line:
    ref: UUID = field(default_factory=uuid4)


@attrs.define
class Parcel:
    ref: str = attrs.field(factory=lambda: uuid4().hex, converter=lambda ref: f"parcel-{ref}")


@dataclass
class Basket:
    lines: list[NewType("OrderLine", Line)]
    parcels: dict[str, Parcel | None]
    gift: Line = field(default_factory=Line)
    number: UUID = field(default_factory=uuid4, init=False)


def model():
    pydantic = pytest.importorskip("pydantic")

    class Keys(pydantic.BaseModel):
        token: pydantic.SecretStr = pydantic.SecretStr("s3cret")

    class Item(pydantic.BaseModel):
        ref: UUID = pydantic.Field(default_factory=uuid4, alias="Ref")

    class Cart(pydantic.BaseModel):
        items: list[Item] = pydantic.Field(alias="Items")
        keys: Keys = pydantic.Field(default_factory=Keys)

    return Cart


GIVEN = UUID(int=7)


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        (lambda: Line, {}),
        (lambda: Basket, {"lines": [{}, {"ref": str(GIVEN)}], "parcels": {"a": {}, "b": None}}),
        (model, {"Items": [{}, {"Ref": str(GIVEN)}]}),
    ],
    ids=["flat", "nested", "pydantic"],
)
async def test_every_attempt_gets_the_defaults_that_the_first_generated(system, kind, sent):
    log, seen = Log(), []

    async def handler(trigger):
        seen.append(trigger.payload)
        if len(seen) == 1:
            raise ConnectionError("before any step")
        await current_run().step("charge", log.do, trigger.payload)
        await current_run().sleep("pause", 10)
        if len(seen) == 3:
            raise FailRun("a dead letter", retry=False)

    async with system:
        ambient = await system.start(handler, payload=kind(), retry=Retry(2))
        handle = await ambient.submit(sent)
        assert "a dead letter" in await system.error_of(handle)
        await ambient.inspector.retry(handle.id)
        await system.result_of(handle)
        await system.result_of(await ambient.submit(sent))
        assert (await handle.record()).trigger.payload == sent
    assert seen[:4] == [seen[0]] * 4
    assert seen[4] != seen[0]
    assert (repr(GIVEN) in repr(seen[3])) == bool(sent)
    assert log == [seen[0], seen[4]]


async def test_a_replay_that_undoes_gets_those_defaults_too(system):
    undone = []

    async def handler(trigger):
        async def undo(ref):
            undone.append(ref == str(trigger.payload.ref))

        await current_run().step("charge", Log().do, trigger.payload.ref, undo=undo)
        raise FailRun("no", retry=False)

    async with system:
        await system.error_of(await (await system.start(handler, payload=Line)).submit({}))
    assert undone == [True]


async def test_a_date_that_is_the_same_all_day_is_kept(system):
    days, seen = [date(2030, 1, 1)], []

    @dataclass
    class Report:
        day: date = field(default_factory=lambda: days[0])

    async def handler(trigger):
        seen.append(trigger.payload.day)
        days[0] += timedelta(days=1)
        await current_run().sleep("pause", 10)

    async with system:
        await system.result_of(await (await system.start(handler, payload=Report)).submit({}))
    assert seen == [date(2030, 1, 1)] * 2


@pytest.fixture
def on_sqlite(tmp_path):
    return System(str(tmp_path / "ambient.db"))


async def test_a_default_that_may_be_a_secret_is_not_stored(on_sqlite, tmp_path):
    numbers = count()

    @dataclass
    class Job:
        key: str = field(default_factory=lambda: "s3cret from the environment")
        token: str = field(default_factory=lambda: f"s3cret {next(numbers)}", repr=False)
        ref: str = field(default_factory=lambda: f"reference {next(numbers)}")

    async def handler(trigger):
        await current_run().sleep("pause", 10)

    async with on_sqlite as system:
        await system.result_of(await (await system.start(handler, payload=Job)).submit({}))
    stored = b"".join(map(Path.read_bytes, tmp_path.glob("ambient.db*")))
    assert b"reference" in stored and b"s3cret" not in stored


async def test_a_result_that_has_gained_a_generated_field_keeps_it(stored):
    log = Log()

    def pricing(*added):
        kind = make_dataclass("Quote", [("euros", int), *added])

        async def quote() -> kind:
            return kind(5)

        async def handler(trigger):
            result = await current_run().step("quote", quote)
            await current_run().wait_for("deployed")
            await current_run().step("bill", log.do, repr(result))
            await current_run().sleep("pause", 10)

        return handler

    async with stored:
        handle = await (old := await stored.start(pricing())).submit(None)
        await stored.wait(5)
        await stored.stop(old)
        new = await stored.start(pricing(("ref", UUID, field(default_factory=uuid4))))
        await new.signal("deployed")
        await stored.result_of(handle)
    assert len(log) == 1


async def test_calls_that_share_an_id_keep_their_own_arguments(system):
    pytest.importorskip("pydantic")
    seen = []

    async def order(line: Line):
        """Order a line."""
        seen.append(line.ref)

    async def handler(trigger):
        for session, line in enumerate([{}, {}, {"ref": str(GIVEN)}]):
            model = ScriptedModel(FunctionCall("order", {"line": line}, "call_0"), "ok")
            runner = Runner(LlmAgent("a", model, tools=[order]), app_name="app")
            await runner.invoke("user", str(session), "go", emit=current_run().emit)

    async with system:
        await system.result_of(await (await system.start(handler)).submit(None))
    assert len(set(seen)) == 3 and seen[2] == GIVEN


async def test_a_tool_that_is_replayed_gets_the_same_arguments(system):
    pytest.importorskip("pydantic")
    seen = []

    async def order(line: Line):
        """Order a line."""
        seen.append(line)
        await current_run().sleep("pause", 10)

    agent = LlmAgent("a", ScriptedModel(FunctionCall("order", {"line": {}}), "ok"), tools=[order])
    async with system:
        await system.result_of(await (await system.start(agent)).submit("go"))
    assert seen == [seen[0]] * 2


async def test_an_approved_tool_is_undone_with_the_defaults_that_were_approved(system):
    pytest.importorskip("pydantic")
    log = Log()

    async def order(line: Line):
        """Order a line."""
        await current_run().step("charge", log.do, str(line.ref), undo=log.undo)
        await current_run().wait_for("shipped")

    model = ScriptedModel(FunctionCall("order", {"line": {}}))
    agent = LlmAgent("a", model, tools=[FunctionTool(order, needs_approval=True)])
    async with system:
        handle = await (ambient := await system.start(agent)).submit("go")
        await system.wait(5)
        [approval] = await ambient.approvals()
        await approval.approve()
        await system.wait(5)
        await handle.cancel()
        assert (await system.end_of(handle)).not_undone == ()
    ref = approval.args["line"]["ref"]
    assert log == [ref, f"undo {ref}"]
