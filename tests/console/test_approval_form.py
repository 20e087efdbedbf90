"""The form for a tool's arguments: what it shows is what runs."""

import enum
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import pytest

from .browser import PHONE, expect, fits, press, scene_in_thread, shows
from .scene import open_booking

ODD = "\nline\r\nbreaks, a hidden \u202e and a \\u202e that is only spelled"
ARGS = {
    "note": "first\n" + "long " * 2000,
    "odd": ODD,
    "guests": 2,
    "room": "small",
    "meal": "fish",
    "at": "2030-02-03T12:00:00",
    "address": {"street": "High St"},
    "tags": ["a"],
}


class Meal(enum.Enum):
    FISH = "fish"
    RICE = "rice"


@dataclass
class Address:
    street: str
    floor: int = 0


async def book(
    note: str,
    odd: str,
    guests: int,
    room: Literal["small", "large"],
    meal: Meal,
    at: datetime,
    address: Address,
    tags: list[str],
    late: bool = False,
    coupon: str | None = None,
):
    """Book a table.

    Args:
        guests: How many will come.
    """
    return {"ran": locals()}


@pytest.fixture
def scene():
    with scene_in_thread(None, open_booking, tool=book, args=ARGS) as scene:
        yield scene


def test_an_untouched_form_approves_the_call_exactly(scene, page):
    page.set_viewport_size(PHONE)
    page.goto(f"{scene.url}/approvals/{scene.approval.id}")
    shows(page, "How many will come.")
    assert fits(page)
    assert page.get_by_label("note").evaluate("it => it.scrollHeight <= it.clientHeight + 1")
    last, button = page.get_by_label("coupon"), page.get_by_role("button", name="Approve")
    assert last.bounding_box()["y"] < button.bounding_box()["y"]
    button.click()
    shows(page, "Approved by console")
    assert scene.call(scene.what_ran) == scene.approval.args
    assert scene.approval.args["odd"] == ODD


def test_each_field_has_its_type_and_its_edit_runs(scene, page):
    page.expected += ["400 ("]
    page.goto(f"{scene.url}/approvals/{scene.approval.id}")
    expect(page.get_by_label("room").locator("option")).to_have_text(["small", "large"])
    page.get_by_label("room").select_option("large")
    page.get_by_label("meal").select_option("rice")
    page.get_by_label("late").select_option("true")
    page.get_by_label("note").fill("two\nlines")
    page.get_by_label("address.floor").fill("3")
    page.get_by_label("tags").fill('["b", "c"]')
    page.get_by_label("coupon").fill("007")
    page.get_by_label("guests").fill("2.5")
    press(page, "Approve")
    expect(page.get_by_label("guests")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("guests").fill("4")
    press(page, "Approve")
    shows(page, "Edited and approved")
    assert scene.call(scene.what_ran) == ARGS | {
        "note": "two\nlines",
        "guests": 4,
        "room": "large",
        "meal": "rice",
        "address": {"street": "High St", "floor": 3},
        "tags": ["b", "c"],
        "late": True,
        "coupon": "007",
    }


def test_a_required_field_that_was_emptied_is_marked(scene, page):
    page.expected += ["400 ("]
    page.goto(f"{scene.url}/approvals/{scene.approval.id}")
    page.get_by_label("guests").fill("")
    page.get_by_label("tags").fill("[1]")
    press(page, "Approve")
    expect(page.locator(".field:has([aria-invalid]) label")).to_have_text(["guests", "tags"])
