import dataclasses
import enum
import json
import math
import subprocess
import sys
from collections.abc import Awaitable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID

import attrs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_ambient.values import (
    MAX_DEPTH,
    NotAValue,
    canonical,
    from_json,
    return_type,
    seconds,
    structure,
    to_json,
)

T = TypeVar("T")
Sku = NewType("Sku", str)
NOON = datetime(2027, 3, 4, 12, tzinfo=UTC)
Size = enum.Enum("Size", {"SMALL": "s", "LARGE": "l"})
Level = enum.IntEnum("Level", ["LOW", "HIGH"])
Colour = enum.StrEnum("Colour", ["RED"])


@attrs.frozen
class Line:
    sku: Sku
    count: int = attrs.field(default=1, validator=attrs.validators.gt(0))


@dataclasses.dataclass
class Order:
    name: str
    lines: list[Line]
    due: date | None = None


class Receipt(pydantic.BaseModel, strict=True):
    paid_at: datetime = pydantic.Field(alias="paidAt")
    tags: set[str] = set()


@attrs.frozen
class Box(Generic[T]):
    item: T


@dataclasses.dataclass
class Sum:
    kind: Literal["sum"]
    of: "list[Sum | Product | int]"


@dataclasses.dataclass
class Product:
    kind: Literal["product"]
    of: "list[Sum | Product | int]"


@dataclasses.dataclass
class Tree:
    branches: "dict[str, Tree]"
    rest: "tuple[Tree, ...]" = ()


class Point(NamedTuple):
    x: int
    at: date


class Options(TypedDict):
    at: date


Cat = attrs.make_class("Cat", {"name": attrs.field(type=str)})
Dog = attrs.make_class("Dog", {"name": attrs.field(type=str)})


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (Order("é", [Line("a", 2)], date(2027, 3, 4)), Order),
        ({"paid": [Receipt(paidAt=NOON, tags={"a", "b"})]}, Mapping[str, Sequence[Receipt]]),
        ((NOON, time(9, 30), timedelta(seconds=1.5)), tuple[datetime, time, timedelta]),
        ({UUID(int=1): Decimal("0.10")}, dict[UUID, Decimal]),
        ({Level.HIGH: {Size.SMALL, Size.LARGE}}, dict[Level, set[Size]]),
        ({1: Path("a/b")}, dict[int, Path]),
        (Box(NOON), Box[datetime]),
        (Tree({"a": Tree({})}, (Tree({}),)), Tree),
        (Point(1, NOON.date()), Point),
        ({"at": NOON.date()}, Options),
        (Colour.RED, Colour),
        (NOON, Annotated[datetime, "when"]),
        (10**30, int),
        (None, None),
        ("12", int | str),
        (12.0, int | float),
        (["1"], list[int] | list[str]),
        (Line("a"), Order | Line | None),
        (Order("a", []), Cat | Order),
        (Receipt(paidAt=NOON), Line | Receipt),
    ],
)
def test_a_value_comes_back_as_it_was(value, kind):
    again = from_json(to_json(value), kind)
    assert (again, type(again)) == (value, type(value))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('"\\[]{}\0é\ud800a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\[]{'), inner),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(JSON)
def test_any_json_can_be_stored_and_its_text_does_not_count_as_nesting(data):
    wide = [data, "[" * 300, nested(MAX_DEPTH - 1), data]
    text = to_json(wide)
    assert b"\0" not in text.encode()
    assert from_json(text) == from_json(canonical(wide)) == wide
    with pytest.raises(NotAValue, match="nested more than"):
        to_json([wide])


def test_json_is_compact_and_keeps_other_alphabets():
    assert to_json({"b": ["字", 1], "a": None}) == '{"b":["字",1],"a":null}'


def test_canonical_text_does_not_depend_on_order():
    letters = "qwertyuiop"
    assert canonical({2: 0, "10": set(letters)}) == to_json({"10": sorted(letters), "2": 0})
    assert json.loads(canonical(Receipt(paidAt=NOON, tags=set(letters))))["tags"] == sorted(letters)


def test_what_is_no_value_is_named_with_its_place():
    loop = Order("a", [])
    loop.lines.append(loop)
    for value, message in [
        ({"a": [1, object()]}, r"\$\.a\[1\]: this object"),
        (Order("a", [b"x"]), r"\$\.lines\[0\]: this bytes"),
        ({"a b": math.nan}, r"\$\['a b'\]: this float"),
        ([Decimal("NaN")], r"\$\[0\]: this Decimal"),
        ({(1, 2): 3}, "a tuple cannot be a key"),
        (Order, "this type"),
        (loop, r"\$\.lines\[0\]: this Order contains itself"),
        (nested(5000), "nested more than"),
    ]:
        for write in (to_json, canonical):
            with pytest.raises(NotAValue, match=message):
                write(value)


@pytest.mark.parametrize("count", ["12", "12.0", '"12"', '" 12.0"', "1.2e1"])
@pytest.mark.parametrize("due", ["2027-03-04", "20270304", "2027-W09-4"])
def test_other_spellings_give_the_same_value(count, due):
    text = f'\ufeff{{"name":"a","new":1,"lines":[{{"sku":"b","count":{count}}}],"due":"{due}"}}'
    expected = Order("a", [Line("b", 12)], date(2027, 3, 4))
    assert repr(from_json(text, Order)) == repr(from_json(text.encode(), Order)) == repr(expected)


@pytest.mark.parametrize(
    "text", ["2027-03-04T12:00:00Z", "2027-03-04 13:00+01:00", "2027-03-04t12:00:00.000z"]
)
def test_other_spellings_of_a_time(text):
    assert structure(text, datetime) == NOON


@pytest.mark.parametrize(
    ("kind", "refused"),
    [
        (str, [None, 1, True, []]),
        (int, [None, True, 1.5, "1.5", "1_000", "1,000", "", "٣", 1e30, "9" * 5000]),
        (float, [None, True, "nan", "inf", "1e999"]),
        (Decimal, ["NaN", True]),
        (bool, ["no", 0, None]),
        (date, ["03/04/2027", "04.03.2027", "2027-03-04T23:00:00-05:00", 20270304]),
        (list[str], ["abc", {"a": 1}, None]),
        (set[str], ["abc"]),
        (tuple[str, str], ["ab", ["a"]]),
        (dict[str, int], [[["a", 1]], []]),
        (Level, [True, 3]),
        (Colour, ["blue"]),
        (Literal[1], [True]),
        (Path, [1]),
        (bytes, [5]),
        (Line, [["sku"], "sku", None]),
        (Options, [[]]),
        (int | None, ["x"]),
        (Cat | Dog, [{"name": "Rex"}]),
        (complex, [1]),
    ],
)
def test_nothing_is_coerced(kind, refused):
    for data in refused:
        with pytest.raises(ValueError, match=r"^\$\.field: "):
            structure({"field": data}, dict[str, kind])


def test_an_error_names_each_field_and_quotes_no_value():
    order = {"name": None, "lines": [{"count": "hunter2"}], "due": "hunter2"}
    with pytest.raises(ValueError) as raised:
        structure([order, {"paidAt": "hunter2", "tags": [1]}], tuple[Order, Receipt])
    assert [problem.partition(":")[0] for problem in str(raised.value).split("; ")] == [
        *("$[0].name", "$[0].lines[0].sku", "$[0].lines[0].count", "$[0].due"),
        *("$[1].paidAt", "$[1].tags[0]"),
    ]
    assert "hunter2" not in str(raised.value)
    with pytest.raises(ValueError, match="'count' must be > 0"):
        structure({"sku": "a", "count": 0}, Line)
    with pytest.raises(ValueError, match="and 980 more"):
        structure([None] * 1000, list[int])


@pytest.mark.parametrize("text", ["NaN", "[Infinity]", "{", "[" * 100_000, b"\xff"])
def test_what_is_not_json_is_a_value_error(text):
    with pytest.raises(ValueError):
        from_json(text)


def test_a_deep_tree_of_tagged_classes_is_read_in_one_pass():
    tree = 1
    for _ in range(40):
        tree = Product("product", [tree])
    assert from_json(to_json(tree), Sum | Product) == tree


def test_the_return_type_is_found_behind_every_kind_of_callable():
    class Shop:
        async def __call__(self, client: "NotImported") -> "list[Order]": ...  # noqa: F821

        async def order(self, name) -> list[Order]: ...

    def later() -> Awaitable[list[Order]]: ...

    @wraps(Shop.order)
    async def decorated(*arguments): ...

    for fn in (Shop(), Shop().order, partial(Shop().order, "a"), later, decorated):
        assert return_type(fn) == list[Order]

    async def unresolved() -> "NotImported": ...  # noqa: F821

    async def generic(item: T) -> T: ...

    for fn in (unresolved, generic, lambda: None, print, Shop):
        assert return_type(fn) is Any


def test_a_duration_is_seconds_or_a_timedelta():
    assert (seconds(2, "delay"), seconds(timedelta(minutes=1), "delay")) == (2.0, 60.0)
    for wrong, error in [("5", TypeError), (True, TypeError), (math.nan, ValueError)]:
        with pytest.raises(error, match="delay"):
            seconds(wrong, "delay")


def test_pydantic_is_not_imported():
    check = "import sys, trio_ambient.values; assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
