import json

import pytest
from support.command import SHOP

import nlt_dspy as nlt
from nlt_dspy import lab

pytestmark = pytest.mark.model
SUBJECTS = [
    "owls",
    "tides",
    "glass",
    "bread",
    "maps",
    "snow",
    "bees",
    "trains",
    "salt",
    "paper",
    "whales",
    "clocks",
    "tea",
    "wool",
    "rivers",
    "stars",
]
MANY = [
    {"name": f"{verb}_{subject}", "description": f"{verb} {subject}"}
    for subject in SUBJECTS
    for verb in ("count", "draw")
]


def user(text):
    return {"role": "user", "content": text}


def names(tools):
    return [tool.get("name") or tool["type"] for tool in tools]


@pytest.fixture(scope="module")
def shop():
    return nlt.load(SHOP, "none")


@pytest.fixture(scope="module")
def tools(shop):
    return [{"name": tool.name.title().replace(" ", "")} for tool in shop.tools]


def test_the_list_only_grows_and_keeps_what_was_called(shop, tools):
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "StockCheck", "arguments": "{}"}}]}
    messages = [
        user("Any promo codes?"),
        called,
        {"role": "tool", "tool_call_id": "a", "content": "7"},
        user("Where is my parcel?"),
    ]
    lists = [names(shop.narrow(tools, messages[:end], top=1)) for end in (1, 3, 4)]
    assert lists == [["Discounts"], ["Discounts", "StockCheck"], ["Discounts", "StockCheck", "OrderStatus"]]


def test_built_in_unknown_and_chosen_tools_win_over_top(shop, tools):
    others = [{"type": "web_search"}, {"name": "final_result"}, MANY[0]]
    kept = shop.narrow(
        [*tools, *others], "Any promo codes?", 1, tool_choice={"type": "function", "name": "CancelOrder"}
    )
    assert names(kept) == ["Discounts", *names(others), "CancelOrder"] and kept[1] is others[0]


def test_many_unknown_tools_are_ranked_by_their_descriptions(shop):
    tools = [*MANY, {"name": "final_result"}]
    assert names(shop.narrow(tools, [user("How many bees are there?")], 1)) == ["count_bees", "final_result"]
    assert len(shop.narrow(tools, [user("How many bees are there?")])) == 31


def test_an_exact_name_wins(shop):
    tools = [{"name": "order_status"}, {"name": "Order status"}, {"name": "Discounts"}]
    assert names(shop.narrow(tools, [user("Any promo codes?")], 1)) == ["order_status", "Discounts"]


def test_it_fails_open(shop, tools):
    with pytest.warns(UserWarning, match="not narrowed"):
        assert shop.narrow(tools, [{"role": "assistant", "content": "Hi"}], 1) == tools


def test_an_image_alone_adds_every_tool_to_the_end(shop, tools):
    turns = [user("Any promo codes?"), user([{"type": "image_url", "image_url": {}}])]
    assert shop.narrow(tools, turns, 1)[0] == shop.narrow(tools, turns[:1], 1)[0]
    assert len(shop.narrow(tools, turns, 1)) == len(tools)


def test_tools_for_output_survive_though_the_program_knows_them():
    tools = [{"name": name} for name in ("get_weather", "get_time", "CityReport", "Refusal")]
    kept = nlt.Selector(tools, lm="none").narrow(tools, [user("weather")], 1, tool_choice="required")
    assert names(kept) == ["get_weather", "CityReport", "Refusal"]


def test_the_cut_is_fitted_to_the_recall_and_saved(tools):
    selector = nlt.Selector(nlt.load(SHOP, "none").tools, lm="none", narrow_recall=0.95)
    lab.compile(selector, SHOP / "train.jsonl", track=False, progress=False).save("shop.json")
    selector, rows = nlt.load("shop.json"), list(map(json.loads, (SHOP / "test.jsonl").read_text().splitlines()))
    kept = [
        [tool.name for tool in selector.narrow(selector.tools, [*row.get("history", ()), user(row["message"])])]
        for row in rows
    ]
    found = [name in own for row, own in zip(rows, kept, strict=True) for name in row["tools"]]
    assert sum(found) >= 0.92 * len(found) and sum(map(len, kept)) < 3 * len(rows)
