"""An edit that the tool would refuse, or misread, names its field and uses nothing up."""

import json
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from decimal import Decimal

import pydantic
import pytest

import trio_ambient as ta
from tests.cli.command import command
from tests.queues import eventually, result_of
from trio_ambient.testing import ScriptedModel

from .scene import open_agent, open_booking, refund, text_of, until


@dataclass
class Address:
    street: str
    floor: int = 0


class Extras(pydantic.BaseModel, extra="allow"):
    note: str = ""


async def book(
    at: datetime,
    opens: time,
    stay: timedelta,
    price: Decimal,
    link: pydantic.HttpUrl,
    address: Address | None,
    extras: Extras,
    guests: int = 2,
):
    return {"ran": locals()}


ARGS = {
    "at": "2030-02-03T12:00:00",
    "opens": "09:30:00",
    "stay": "PT1H",
    "price": "9.50",
    "link": "https://example.com/",
    "address": {"street": "High St"},
    "extras": {"note": ""},
}


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        ("at", "2030-02-30T12:00:00", "date-time"),
        ("opens", "25:00", "time"),
        ("stay", "a while", "duration"),
        ("price", "9,50", "decimal"),
        ("link", "https://", "uri"),
        ("link", "ftp://example.com", "https"),
        ("address", {"street": "High St", "flor": 3}, "flor"),
    ],
)
async def test_a_bad_edit_is_named_and_the_approval_stays_open(field, value, said):
    async with open_booking(None, book, ARGS) as scene:
        with pytest.raises(ta.AmbientError, match=f"{field}: .*{said}.*approval.bad_args"):
            await scene.approval.approve(args=ARGS | {field: value})
        await scene.approval.approve()
        assert (await scene.what_ran())["at"] == ARGS["at"]


async def test_the_form_and_the_command_refuse_it_too(tmp_path):
    bad, store = "2030-02-30T12:00:00", tmp_path / "ambient.db"
    async with open_booking(store, book, ARGS) as scene:
        id, edit = scene.approval.id, json.dumps(ARGS | {"at": bad})
        page = await scene.client.post(
            f"/approvals/{id}", data={"decision": "approve", "arg0": bad}
        )
        assert "Nothing was decided" in page.text and 'name="arg0" aria-invalid' in page.text
        code, _, said = await command("approve", id, "--args", edit, "--store", store)
        assert code == 1 and f"at: {bad!r}" in said
        await scene.approval.reject()


async def test_an_edit_is_shown_with_the_defaults_that_it_runs_with():
    async with open_booking(None, book, ARGS) as scene:
        await scene.approval.approve(args=ARGS | {"extras": {"any": "key"}})
        ran = await scene.what_ran()
        assert (ran["guests"], ran["address"]["floor"]) == (2, 0)
        page = text_of(await scene.client.get(f"/approvals/{scene.approval.id}"))
        shown = page.partition("that were approved")[2].partition("The model had asked")[0]
        assert json.loads(shown) == ran


def desk():
    """Its tool refuses a date in the past, which the schema does not say."""

    async def remind(on: pydantic.FutureDate):
        ran.append(str(on))

    ran, model = [], ScriptedModel(ta.FunctionCall("remind", {"on": "2999-01-01"}), "Done.")
    return ta.LlmAgent("desk", model, tools=[ta.FunctionTool(remind, needs_approval=True)]), ran


@pytest.mark.parametrize("decision", ["approve", "reject"])
async def test_an_edit_that_only_the_tool_refuses_is_asked_about_again(location_or_none, decision):
    agent, ran = desk()
    async with open_agent(agent, store=location_or_none) as (ambient, client):
        handle = await ambient.submit("Remind me.")
        [first] = await eventually(ambient.approvals)
        await first.approve(args={"on": "1999-01-01"})
        [again] = await eventually(ambient.approvals)
        assert again.args == first.args
        page = await client.get(f"/approvals/{again.id}")
        assert "on: Date should be in the future. It has not run" in page.text
        await client.post(page.url, data={"decision": decision, "arg0": "2998-01-01"})
        assert await result_of(handle) == "Done."
    assert ran == (["2998-01-01"] if decision == "approve" else [])


async def test_a_program_that_keeps_making_a_bad_edit_is_not_asked_for_ever():
    async def edit(approval):
        await approval.approve(args={"on": "1999-01-01"})

    agent, ran = desk()
    async with open_agent(agent, on_approval=edit) as (ambient, _):
        await result_of(handle := await ambient.submit("Remind me."))
        assert (len(await ambient.approvals(run_id=handle.id)), ran) == (4, [])
    assert "should be in the future" in repr(agent.model.requests[-1].contents[-1])


async def test_the_conversation_says_which_of_several_calls_was_decided_and_by_whom():
    calls = [ta.FunctionCall("refund", {"order": order, "amount": 900}) for order in "AB"]
    tool = ta.FunctionTool(refund, needs_approval=True)
    agent = ta.LlmAgent("desk", ScriptedModel(calls, "Done."), tools=[tool])
    async with open_agent(agent) as (ambient, client):
        await until(handle := await ambient.submit("Refund both."), "suspended")
        asked = {each.args["order"]: each for each in await ambient.approvals()}
        await asked["A"].approve(args={"order": "A", "amount": 450}, by="ana")
        await asked["B"].reject(by="bo")
        await result_of(handle)
        page = text_of(await client.get(f"/runs/{handle.id}"))
    assert 'Edited and approved by ana: refund { "order": "A", "amount": 450 }' in page
    assert 'Rejected by bo: refund { "order": "B", "amount": 900.0 }' in page
