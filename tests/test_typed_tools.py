"""Tools that take and return more than JSON's own types, and `execute_code` in each API's format."""

import asyncio
import dataclasses
import datetime as dt
import decimal
import enum
import functools
import importlib
import itertools
import json
import subprocess
import sys
import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Generic, Literal, Optional, TypedDict, TypeVar, Union

import pydantic
import pytest
from harness import ROOT, value_of
from toolcell import AsyncSandbox, Sandbox, Tool
from typing_extensions import NotRequired

T = TypeVar("T")
ID = "12345678-1234-5678-1234-567812345678"
RAW, ENCODED = b"\xff\x00\xfe", {"base64": "/wD+"}
Tree = Union[int, list["Tree"]]


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(TypedDict):
    city: Annotated[str, "In English."]
    since: "NotRequired[dt.date]"


class Label(pydantic.BaseModel, strict=True):
    image: bytes
    printed_at: dt.datetime = pydantic.Field(alias="printedAt")
    copies: int = pydantic.Field(1, gt=0)


@dataclasses.dataclass
class Parcel:
    id: uuid.UUID
    to: Address
    speed: Speed = Speed.SLOW
    label: Optional[Label] = None
    inside: list["Parcel"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Page(Generic[T]):
    items: list[T]


class Reading(pydantic.BaseModel):
    value: object


class Card(pydantic.BaseModel):
    kind: Literal["card"]
    number: Annotated[str, pydantic.PlainSerializer(lambda number: number[-2:], when_used="json")]


@dataclasses.dataclass
class Cash:
    kind: Literal["cash"]
    amount: int

    def __post_init__(self):
        if self.amount < 0:
            raise ValueError("a debt")


class Unknown:
    pass


LABEL = Label(image=RAW, printedAt=dt.datetime(2024, 2, 29, 12, tzinfo=dt.timezone.utc))
INNER = Parcel(uuid.UUID(ID), {"city": "Bern"})
PARCEL = Parcel(uuid.UUID(ID), {"city": "Oslo", "since": dt.date(2020, 1, 2)}, Speed.FAST, LABEL, [INNER])
SENT = {
    "id": ID,
    "to": {"city": "Oslo", "since": "2020-01-02"},
    "speed": "fast",
    "label": {"image": ENCODED, "printedAt": "2024-02-29T12:00:00+00:00", "copies": 1},
    "inside": [{"id": ID, "to": {"city": "Bern"}, "speed": "slow", "label": None, "inside": []}],
}
RESULTS = {
    "keys": ({dt.date(2020, 1, 2): {Speed.FAST}, 1: (RAW,)}, {"2020-01-02": ["fast"], "1": [ENCODED]}),
    "large": (
        [Reading(value=7**99), Cash("cash", 7**99)],
        [{"value": 7**99}, {"kind": "cash", "amount": 7**99}],
    ),
    "text as bytes": (Reading(value=b"abc"), {"value": {"base64": "YWJj"}}),
    "own serialiser": (Card(kind="card", number="1234"), {"kind": "card", "number": "34"}),
    "decimal": (decimal.Decimal("0.10"), "0.10"),
}
CYCLE = Page([])
CYCLE.items.append(CYCLE)
NOT_JSON = {
    "nan in a dataclass": Page([float("nan")]),
    "nan in a model": Reading(value=[float("inf")]),
    "unknown in a model": Reading(value=Unknown()),
    "endless": Page(itertools.count()),
    "cycle": CYCLE,
}


def ship(parcel: Annotated[Parcel, "What to send."], /, speed: Speed = Speed.SLOW) -> Parcel:
    """Send a parcel."""
    assert (parcel, type(speed)) == (PARCEL, Speed)
    return parcel


async def pay(how: Annotated[Union[Card, Cash], pydantic.Field(discriminator="kind")], **due: dt.date):
    return [how, {name: date.year for name, date in due.items()}]


def fetch(name: str):
    return RESULTS[name][0] if name in RESULTS else NOT_JSON[name]


@pytest.fixture(scope="module")
def box():
    with Sandbox([ship, pay, fetch, "write_file"]) as box:
        yield box


def run(box, code):
    return box.execute(f"from hermes_tools import *\n{code}")


def taking(annotation):
    def echo(it):
        return it

    echo.__annotations__ = {"it": annotation}
    return Tool(echo)


def test_nested_types_reach_the_tool_as_themselves_and_the_script_as_json(box):
    assert value_of(run(box, f"ship({SENT}, 'fast')")) == SENT
    paid = {"kind": "cash", "amount": 7**99}
    assert value_of(run(box, f"pay({paid}, first='2030-01-01')")) == [paid, {"first": 2030}]


def test_a_script_passes_its_own_dates_dataclasses_and_bytes(box):
    code = f"""
import dataclasses, datetime as dt, uuid
Label = dataclasses.make_dataclass("Label", ["image", "printedAt"])
label = Label({RAW}, dt.datetime(2024, 2, 29, 12, tzinfo=dt.timezone.utc))
ship({{**{SENT}, "id": uuid.UUID({ID!r}), "to": {{"city": "Oslo", "since": dt.date(2020, 1, 2)}}, "label": label}})
"""
    assert value_of(run(box, code)) == SENT


def test_bytes_are_not_mistaken_for_text(box):
    assert "ToolDenied" in run(box, "write_file('a', b'abc')").error


@pytest.mark.parametrize(
    "value",
    [
        PARCEL,
        RAW,
        dt.time(1, 2, 3),
        decimal.Decimal("0.10"),
        dt.timedelta(days=400, seconds=86_399, microseconds=7),
        -dt.timedelta(microseconds=1),
    ],
    ids=lambda given: type(given).__name__,
)
def test_what_a_script_encodes_a_tool_decodes(value, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "runtime-stubs")
    sent = json.loads(importlib.import_module("_toolcell_tools").request(0, "echo", {"it": value}))
    assert taking(type(value))(sent["arguments"]) == value


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_needs_no_annotation(box, name):
    assert value_of(run(box, f"fetch({name!r})")) == RESULTS[name][1]


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_result_that_json_would_spoil_is_an_error(box, name):
    assert "the tool's result is not JSON" in run(box, f"fetch({name!r})").error


@pytest.mark.parametrize(
    ("change", "kind", "named"),
    [
        ({"to": {}}, "ToolDenied", 'parcel/to: "city" is a required'),
        ({"sped": "fast"}, "ToolDenied", "'sped' was unexpected"),
        ({"speed": "warp"}, "ToolDenied", "parcel/speed"),
        ({"label": {**SENT["label"], "copies": 0}}, "ToolDenied", "parcel/label/copies"),
        ({"inside": [{"id": ID, "to": {"city": 1}}]}, "ToolDenied", "parcel/inside/0/to/city"),
        ({"label": {**SENT["label"], "image": {"base64": "!"}}}, "ToolError", "parcel/label/image: not valid base64"),
        ({"to": {"city": "", "since": "2021-02-29"}}, "ToolError", "parcel/to/since: Input should be a valid date"),
        ({"inside": [{"id": "", "to": {"city": ""}}] * 7}, "ToolError", "; and 2 more"),
    ],
)
def test_a_bad_field_is_named(box, change, kind, named):
    error = run(box, f"ship({ {**SENT, **change} })").error.splitlines()[-1]
    assert (kind in error, named in error) == (True, True), error


def test_a_bad_field_is_named_in_a_union_and_a_type_has_its_say(box):
    assert "argument how/cash/amount: Field required" in run(box, "pay({'kind': 'cash'})").error
    assert "a debt" in run(box, "pay({'kind': 'cash', 'amount': -1})").error


def test_the_model_reads_every_field_and_how_it_crosses(box):
    assert box.tool_definition(allow=["ship"])["description"].endswith("""
ship(parcel: dict, speed: str = "slow")
    Send a parcel.
    Returns Parcel.
    Parcel = {'id': UUID, 'to': Address, 'speed'?: 'slow' | 'fast', 'label'?: Label | None, 'inside'?: list[Parcel]}
    Address = {'city': str (In English.), 'since'?: date}
    Label = {'image': bytes, 'printedAt': datetime, 'copies'?: int > 0}
    In a result, date is ISO 8601 text, datetime is ISO 8601 text, UUID is text, bytes is {"base64": str}. An argument may be that, or the Python object itself.
    parcel: Parcel. What to send.
    speed: 'slow' | 'fast'.""")


@pytest.mark.parametrize(
    ("annotation", "sent", "received"),
    [
        (Page[dt.date], {"items": ["2020-01-02"]}, Page([dt.date(2020, 1, 2)])),
        ("Optional[Address]", {"city": "Oslo", "zip": 1}, {"city": "Oslo", "zip": 1}),
        (Mapping[int, tuple[Speed, ...]], {"1": ["fast"]}, {1: (Speed.FAST,)}),
        (Literal[Speed.FAST], "fast", Speed.FAST),
        (Iterable[bytes], ["abcd", ENCODED], [b"abcd", RAW]),
        (dataclasses.make_dataclass("Odd", [("a", Unknown), ("b", "Missing")], eq=False), {"a": 1, "b": 2}, None),
    ],
    ids=["generic", "extra key", "containers", "one member", "text as bytes", "unknown fields"],
)
def test_an_argument_becomes_its_type(annotation, sent, received):
    found = taking(annotation)({"it": sent})
    assert (found == received) if received else (type(found), vars(found)) == (annotation, sent)


@pytest.mark.parametrize(
    "annotation",
    [Unknown, "Missing", Optional[Unknown], type[int], object, T, 7, list[Unknown], Collection[int], dict[str], Tree],
    ids=str,
)
def test_plain_and_unknown_types_are_passed_on_untouched(annotation):
    sent = [1]
    assert taking(annotation)({"it": sent}) is sent


@pytest.mark.parametrize(
    ("annotation", "note"), [(list[str], "Returns list[str]."), (dict, ""), (pydantic.BaseModel, "")]
)
def test_a_result_is_described_if_there_is_something_to_say(annotation, note):
    def make() -> annotation:
        pass

    assert Tool(make).spec()["description"] == note


def test_a_partial_keeps_its_types_and_a_schema_given_by_hand_converts_nothing():
    def span(start: dt.date, end: dt.date):
        return [start, end]

    assert Tool(functools.partial(span, end="mine"))({"start": "2020-01-02"}) == [dt.date(2020, 1, 2), "mine"]
    assert Tool(span, input_schema={"type": "object"})({"start": "a", "end": "b"}) == ["a", "b"]


def test_importing_toolcell_does_not_import_pydantic():
    program = "import sys, toolcell\nprint([name for name in sys.modules if 'pydantic' in name])"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "python") == b"[]\n"


def test_every_format_holds_the_same_definition(box):
    async def from_async():
        async with AsyncSandbox() as other, other.session() as session:
            return [await door.tool_definition(format="openai") for door in (other, session)]

    with box.session() as session:
        for door in (box, session):
            plain = door.tool_definition()
            assert plain == door.tool_definition(format="anthropic")
            plain["parameters"] = plain.pop("input_schema")
            assert door.tool_definition(format="openai") == {"type": "function", "function": plain}
            assert door.tool_definition(format="openai-responses") == {"type": "function", "strict": False, **plain}
    assert [found["function"]["name"] for found in asyncio.run(from_async())] == ["execute_code"] * 2
    with pytest.raises(ValueError, match="'openai-responses', not 'gemini'"):
        box.tool_definition(format="gemini")
