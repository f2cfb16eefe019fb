import asyncio
import enum
import functools
import inspect
import json
from pathlib import Path
from typing import Annotated, Literal

import dspy
import pydantic
import pytest
from langchain_core import tools as langchain

import nlt_dspy as nlt
from nlt_dspy.tools.listing import list_tool

GITHUB = Path(__file__).parents[3] / "shared/data/github-mcp/tools.json"
SCHEMA = {"type": "object", "properties": {"id": {"type": "string", "pattern": "^[0-9]+$"}}, "required": ["id"]}
ABOUT = {"name": "track", "description": "Find a parcel."}


def track(order: int, carrier: Literal["post", "van"] = "post") -> str:
    """Find a parcel.

    Args:
        order: the order number
    """
    return f"{order + 1} by {carrier}"


async def track_later(order: int) -> str:
    """Find a parcel."""
    return f"{order + 1} by post"


def only(source):
    (tool,) = nlt.read_tools([source])
    return tool


def called(tool, **arguments):
    result = tool.function(**arguments)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@pytest.mark.parametrize(
    "body",
    [
        [ABOUT | {"parameters": SCHEMA}],
        [{"type": "function", "function": ABOUT | {"parameters": SCHEMA, "strict": True}}],
        {"tools": [ABOUT | {"type": "function", "parameters": SCHEMA}]},
        [ABOUT | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
        {"jsonrpc": "2.0", "result": {"tools": [ABOUT | {"inputSchema": SCHEMA, "icons": []}]}},
    ],
    ids=["ours", "openai chat", "openai responses", "anthropic", "mcp"],
)
def test_every_providers_json_gives_the_same_tool_with_its_whole_schema(body):
    Path("tools.json").write_text(json.dumps(body))
    assert nlt.read_tools("tools.json") == [nlt.Tool(**ABOUT, parameters=SCHEMA, strict="strict" in str(body) or None)]


def test_a_function_is_described_by_its_types_and_docstring():
    tool = only(track)
    assert (tool.name, tool.description, tool.required) == ("track", "Find a parcel.", ["order"])
    assert tool.properties["order"] == {"type": "integer", "description": "the order number"}
    assert tool.properties["carrier"]["enum"] == ["post", "van"]


@pytest.mark.parametrize("wrap", [lambda function: function, dspy.Tool, langchain.tool], ids=["bare", "dspy", "chain"])
@pytest.mark.parametrize("function", [track, track_later])
def test_functions_and_other_libraries_tools_can_be_called(wrap, function):
    tool = only(wrap(function))
    assert (tool.name, tool.required, tool.properties["order"]["type"]) == (function.__name__, ["order"], "integer")
    assert tool.description.startswith("Find a parcel.")
    assert called(tool, order=41) == "42 by post"


def test_langchains_plain_tool_and_dict_schema_work():
    plain = only(langchain.Tool(**ABOUT, func=str.upper))
    assert called(plain, **{plain.required[0]: "a1"}) == "A1"
    structured = only(langchain.StructuredTool(**ABOUT, args_schema=SCHEMA, func=lambda id: f"#{id}"))
    assert (structured.properties, called(structured, id="7")) == (SCHEMA["properties"], "#7")


def test_json_values_become_the_annotated_types():
    class Size(enum.Enum):
        SMALL = "s"

    class Address(pydantic.BaseModel):
        city: str

    def ship(size: Size, to: list[Address], schema: str, title: str = ""):
        return size, to, schema

    assert called(only(ship), size="s", to=[{"city": "Leeds"}], schema="x") == (
        Size.SMALL,
        [Address(city="Leeds")],
        "x",
    )


def test_pydantic_fields_describe_parameters():
    def order(size: Annotated[int, pydantic.Field(gt=0)], count: int = pydantic.Field(2, description="how many")):
        return size, count

    tool = only(order)
    assert (tool.required, tool.properties["size"]["exclusiveMinimum"]) == (["size"], 0)
    assert tool.properties["count"]["description"] == "how many"
    assert called(tool, size=9) == (9, 2)


def test_positional_only_parameters_are_passed_by_position():
    def join(first: str, second: str = "b", /, *, third: str = "c"):
        return first + second + third

    assert called(only(join), first="a", third="z") == "abz"


def test_what_a_partial_or_a_method_binds_is_hidden_from_the_model():
    class Shop:
        def find(self, order: int):
            return order

    assert list(only(functools.partial(track, carrier="van")).properties) == ["order"]
    assert list(only(Shop().find).properties) == ["order"]


def test_a_python_file_gives_the_public_functions_that_it_defines():
    Path("tools.py").write_text(
        "from __future__ import annotations\nfrom datetime import date\nfrom os.path import join\n"
        "def _year(day): return day.year\ndef year(day: date): return _year(day)\n"
    )
    (tool,) = nlt.read_tools("tools.py")
    assert (tool.name, called(tool, day="2027-01-04")) == ("year", 2027)


def untypable(stream: asyncio.Queue):
    pass


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ([untypable], "untypable: its parameters have no JSON Schema"),
        ([{"name": "a", "descripton": "b"}], "tool 1.*Did you mean 'description'"),
        ([{"name": "a", "parameters": {"properties": {"x": {"type": "dict"}}}}], "no JSON Schema at"),
        ([{"name": "a", "parameters": {"x": "string"}}], "must read"),
        ([{"name": "a", "min_recall": 0.9, "threshold": 0.3}], "Keep one"),
        ([{"name": " _ "}], "cannot name a tool"),
        ([None], "no tool"),
        (track, "no tools were found"),
        ("absent.json", "absent.json"),
    ],
)
def test_a_wrong_tool_is_refused_with_its_place_and_the_fix(source, said):
    with pytest.raises(nlt.InputError, match=said):
        nlt.read_tools(source)


@pytest.mark.skipif(not GITHUB.exists(), reason="the GitHub MCP catalog is not part of the repository")
def test_githubs_catalog_loads_and_its_names_listing_is_under_a_third_of_the_full_one():
    tools = nlt.read_tools(GITHUB)
    size = {listing: sum(len(list_tool(tool, listing)) for tool in tools) for listing in ("names", "lean", "full")}
    assert len(tools) == 117
    assert size["names"] <= 0.32 * size["full"] and size["names"] < size["lean"] < size["full"]
