from itertools import product

import numpy as np
import pytest

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.conversation.turns import turns_of_request
from nlt_dspy.gateway.bill import Ledger, PrefixCache, Tokens, tool_tokens
from nlt_dspy.gateway.plan import Chooser, Plan
from nlt_dspy.gateway.search_tool import SEARCH_TOOL_TOKENS, search_tool
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.fitting.plans import fit_plans
from nlt_dspy.lab.measuring.bill import simulated_bill
from nlt_dspy.lab.report.page import report_of
from nlt_dspy.program.opening import open_program
from nlt_dspy.program.plans import Overhead, PlanRule
from nlt_dspy.screen.screen import Screen
from nlt_dspy.tools.choice import ToolChoice
from nlt_dspy.tools.tool import match_names

ANIMALS = ["ants", "bats", "bees", "cats", "cows", "crabs", "deer", "dogs", "ducks"]
ANIMALS += ["foxes", "frogs", "goats", "hens", "mice", "owls", "pigs", "rats", "seals"]
SCHEMA = {"type": "object", "properties": {"where": {"type": "string", "description": "A place. " * 300}}}
TOOLS = [
    {"name": f"{verb}_{animal}", "description": f"{verb.title()} the {animal}.", "parameters": SCHEMA}
    for animal in ANIMALS
    for verb in ("count", "feed")
]
NAMES = [tool["name"] for tool in TOOLS]
WHOLE = Plan(list(range(len(TOOLS))), [])


def asking(name, result="7"):
    call = {"id": name, "function": {"name": name, "arguments": "{}"}}
    return [
        {"role": "user", "content": f"Please {name.replace('_', ' the ')}."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": result},
        {"role": "assistant", "content": f"Done: {result}."},
    ]


def logs(names):
    return [{"messages": asking(name, str(number))} for number, name in enumerate(names)]


def fitted(data):
    program = nlt.Selector(TOOLS, lm="none").program
    return program.but(plans=fit_plans(program.task, rows_for(program.task, data), None))


def plan(program, messages, tools=TOOLS, **options):
    return Chooser(program, tools, turns_of_request(messages) if messages else (), **options).plan()


@pytest.fixture(scope="module")
def skewed():
    return fitted(logs(NAMES[2:5] * 20))


@pytest.fixture(scope="module")
def bare():
    return nlt.Selector(TOOLS, lm="none").program


def test_the_core_is_what_the_logs_use_with_or_without_the_conversation(skewed):
    skewed.save("program.json")
    rest = [0, 1, *range(5, len(TOOLS))]
    for messages in (None, asking("count_bats")[:1], asking("feed_bats") + asking("count_owls")[:1]):
        assert plan(open_program("program.json"), messages) == Plan([2, 3, 4], rest, rest)


def test_called_and_chosen_tools_join_the_end_unless_the_list_cannot_change(skewed):
    choice = {"type": "function", "function": {"name": "count_ants"}}
    assert plan(skewed, asking("feed_seals"), tool_choice=ToolChoice.of(choice)).sent == [2, 3, 4, len(TOOLS) - 1, 0]
    assert plan(skewed, asking("feed_seals"), deferred=True).sent == [2, 3, 4]


def test_unknown_and_built_in_tools_are_always_sent(skewed):
    tools = [{"type": "web_search"}, *TOOLS, {"name": "wash_yaks"}]
    assert plan(skewed, None, tools).sent == [0, 3, 4, 5, len(tools) - 1]


def test_the_list_goes_whole_where_no_plan_is_cheaper(skewed, bare):
    assert plan(bare, asking("count_ants")) == WHOLE
    assert plan(fitted(logs(NAMES * 2)), None) == WHOLE
    assert plan(fitted(logs(NAMES[:3] * 2)), None) == WHOLE
    assert plan(skewed, None, cache_price=0) == WHOLE
    assert not plan(skewed, None, [{"name": name} for name in NAMES]).held
    assert not plan(skewed, None, [*TOOLS[:6], *({**tool, "name": f"{tool['name']}_too"} for tool in TOOLS)]).held


def test_labelled_messages_do_not_show_that_a_tool_is_never_needed():
    rows = [{"message": f"{name} {number}", "tools": [name]} for name in NAMES[:3] for number in range(40)]
    assert plan(fitted(rows), None) == WHOLE


def test_a_conversation_that_keeps_needing_held_tools_goes_whole_for_good(skewed):
    messages = [message for name in NAMES[10:20] for message in asking(name, "x" * 20_000)]
    went_whole = [not plan(skewed, messages[:end]).held for end in range(1, len(messages), 2)]
    assert not went_whole[0] and went_whole[-1] and went_whole == sorted(went_whole)


@pytest.mark.parametrize("limit", [2, 4, 34, 35])
def test_a_list_past_the_limit_is_narrowed_with_room_for_the_search(bare, skewed, limit):
    choice = {"type": "function", "name": "feed_seals"}
    for program in (bare, skewed):
        found = plan(program, None, limit=limit, tool_choice=ToolChoice.of(choice))
        assert len(found.sent) < limit and len(TOOLS) - 1 in found.sent
        assert sorted(found.sent + found.held) == WHOLE.sent


def test_just_past_the_limit_all_conversations_share_one_list(bare):
    assert plan(bare, asking("count_ants")[:1], limit=35) == plan(bare, asking("feed_seals")[:1], limit=35)


@pytest.mark.model
def test_picks_are_fixed_at_the_first_turn_unless_the_rule_says_otherwise(bare):
    rule = PlanRule(core=("count_ants",), picks=1, overhead=Overhead(tools=1))
    messages = asking("feed_owls") + asking("count_pigs")[:1]
    for every_turn, more in ((False, []), (True, ["count_pigs"])):
        found = plan(bare.but(plans=(rule.but(every_turn=every_turn),)), messages, cache_price=1)
        assert [NAMES[place] for place in found.sent] == ["count_ants", "feed_owls", *more]


@pytest.mark.model
def test_top_gives_a_short_list_whatever_the_bill(bare, skewed):
    assert plan(bare, asking("feed_owls")[:1], top=1).sent == [NAMES.index("feed_owls")]
    assert plan(skewed, None, top=1, cache_price=0).sent == [2, 3, 4]


def test_the_bill_shows_a_saving_and_a_loss(skewed):
    usual, other = (rows_for(skewed.task, logs(names)) for names in (NAMES[2:5] * 7, NAMES[10:31]))
    saving, loss = simulated_bill(skewed, usual, 0.1), simulated_bill(skewed, other, 0.1)
    assert saving.with_gateway < 0.3 * saving.without and not saving.searches and "It saves" in saving.in_words
    assert loss.searches == 0.5 and "It adds" in loss.in_words


@pytest.mark.model
def test_a_compile_stores_plans_and_the_report_gives_the_bill():
    data = logs(NAMES[2:5] * 10)
    selector = lab.compile(nlt.Selector(TOOLS, lm="none"), data, optimizer="none", track=False, progress=False)
    run = lab.evaluate(selector, data[:6], cache_price=0.5, track=False, progress=False)
    assert run.metrics["bill_with_gateway"] < 0.3 * run.metrics["bill_without"]
    assert "at a cache price of 0.5" in report_of([run])


def test_a_change_of_the_list_loses_the_whole_cache():
    cache = PrefixCache()
    assert cache.send(["tool", "user"]) == Tokens(2, 0)
    assert cache.send(["tool", "user", "more"]) == Tokens(3, 2)
    assert cache.send(["TOOL", "user", "more"]) == Tokens(3, 0)


def test_reported_tokens_correct_both_sides_of_the_bill():
    ledger, whole, sent = Ledger(0.1), Tokens(1000, 900), Tokens(200, 100)
    assert ledger.bill(whole, [sent]) == pytest.approx((110, 190))
    assert ledger.bill(whole, [sent], [Tokens(400, 200)]) == pytest.approx((220, 228))
    assert ledger.bill(whole, [sent], [Tokens(200, 0)]) == pytest.approx((200, 1000))
    assert ledger.bill(whole, [sent, Tokens(300, 0)]).saved == pytest.approx(-220)
    assert ledger.bill(whole, [whole], [Tokens(1100, 1000)]).saved == 0
    assert ledger.bill(whole, [sent], [Tokens(500, 450)], shadow=True) == pytest.approx((55, 95))


def test_what_the_providers_search_adds_is_paid_for_and_never_counted_as_saved():
    ledger, whole, sent = Ledger(1), Tokens(30_000, 0), Tokens(1000, 0)
    assert ledger.bill(whole, [sent], [Tokens(1000, 0), Tokens(2500, 0)]).saved == pytest.approx(26_500)
    assert ledger.bill(whole, [sent], [Tokens(3500, 0)]).saved == pytest.approx(29_000)


@pytest.mark.model
def test_a_deferred_list_and_the_search_tool_stay_as_they_were_at_the_start(bare, skewed):
    messages = asking("feed_owls") + asking("count_pigs")
    assert plan(bare, messages, top=1, deferred=True) == plan(bare, messages[:1], top=1, deferred=True)
    for program, options in ((bare, {"top": 1}), (skewed, {"cache_price": 1})):
        first, later = plan(program, messages[:1], **options), plan(program, messages, **options)
        assert first.sent != later.sent and first.searchable == later.searchable


def test_the_search_tool_says_how_many_tools_it_has_and_of_what_kinds():
    few, many = (search_tool(TOOLS, places)["description"] for places in ([0, 3], range(len(TOOLS))))
    assert "Up to 2 " in few and "count_ants, feed_bats." in few
    assert "Up to 36 " in many and all(animal in many for animal in ANIMALS)
    tools = [{"name": f"{first}_{second}{third}"} for first, second, third in product(ANIMALS[:15], repeat=3)]
    assert tool_tokens({"type": "function"} | search_tool(tools, range(len(tools)))) <= SEARCH_TOOL_TOKENS


@pytest.mark.parametrize(
    "form",
    ["mcp__shop__{}", "mcp__my_shop__{}", "shop.{}", "shop/{}", "shop:{}", "shop___{}", "mcp_shop_{}", "{}_mcp_shop"],
)
def test_a_servers_name_does_not_count(form):
    served = form.format("order_status")
    assert match_names([served], ["status", "Order status"]) == {served: "Order status"}
    assert match_names(["order_status"], [served]) == {"order_status": served}


def test_a_name_is_not_matched_to_another_tool():
    assert match_names(["shop_order_status", "shop_stock_check"], ["order_status", "stock_check"]) == {
        "shop_order_status": "order_status",
        "shop_stock_check": "stock_check",
    }
    assert match_names(["shop.search"], ["mcp__shop__search"]) == {"shop.search": "mcp__shop__search"}
    assert match_names(["mcp__a__search", "search"], ["search"]) == {"search": "search"}
    assert not match_names(["mcp__a__search", "mcp__b__search"], ["search"])
    assert not match_names(["mcp__a__search"], ["mcp__b__search"])
    assert not match_names(["cancel_order", "cancel_flight", "undo_stock_check"], ["order", "flight", "stock_check"])
    assert not match_names(["mcp__shop__cancel_order"], ["order"])


def test_a_logged_call_may_bear_its_servers_name(bare):
    assert rows_for(bare.task, logs(["mcp__farm__feed_owls"]))[0].tools == ("feed_owls",)


@pytest.mark.model
def test_a_long_conversation_is_scored_a_bounded_number_of_times(monkeypatch):
    scored = []
    monkeypatch.setattr(Screen, "relevance", lambda _, said: scored.append(said) or np.arange(len(TOOLS), 0, -1))
    messages = asking("feed_seals") + asking("feed_ants") * 200
    found = plan(nlt.Selector(TOOLS, lm="none").program, messages, top=1)
    assert sorted(found.sent) == [0, 1, len(TOOLS) - 1] and 32 <= len(scored) <= 64


def test_just_past_the_limit_the_logs_and_the_system_prompt_say_what_stays(bare, skewed):
    assert set(plan(bare, None, limit=35).held) >= {34, 35}
    assert not set(plan(bare, None, limit=35, instructions="You count and feed a seal.").held) & {34, 35}
    others = [{**tool, "name": f"{tool['name']}_too", "description": "Longer than the others."} for tool in TOOLS]
    assert min(plan(skewed, None, [*TOOLS[:8], *others], limit=43).held) >= 8
