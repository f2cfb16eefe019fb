import asyncio
import json

import dspy
import pytest
from support.scripted import (
    NAMES,
    PERSON,
    RETURN,
    STATUS,
    TOOLS,
    asked,
    grid_for,
    grid_reply,
    prompt_of,
    response,
    scripted_lm,
)

import nlt_dspy as nlt
from nlt_dspy.tools.grounding import Incomplete

MESSAGE = "Where is order 41? And get me a person."
CALLS = [nlt.Call(STATUS, {"order_id": "41"}), nlt.Call(PERSON, {})]
BOTH = {
    "grid": grid_for(STATUS, PERSON),
    "names": f"Tools: {PERSON}, {STATUS}",
    "action": f'ACTION: {STATUS}(order_id="41")\nACTION: {PERSON}()',
    "json": json.dumps([call._asdict() for call in CALLS]),
}
NOTHING = {"grid": grid_for(), "names": "Tools: none", "action": "ACTION: none", "json": "[]"}
UNUSABLE = {
    "grid": f"{STATUS} – YES",
    "names": "Tools: Teleport",
    "action": "ACTION: Teleport()",
    "json": '[{"name": "Order status", "arguments": {',
}
KINDS = pytest.mark.parametrize("kind", BOTH)


def selecting(*replies, **style):
    lm = scripted_lm(replies)
    return nlt.Selector(TOOLS, lm=lm, name="Shoe Desk", context="a shoe shop", style=style), lm.engine.requests


def lines(*verdicts):
    return "\n".join(f"{name} – {verdict}" for name, verdict in zip(NAMES, verdicts, strict=True))


@KINDS
def test_every_style_gives_the_same_selection_sync_and_async(kind):
    selector, requests = selecting(BOTH[kind], BOTH[kind], kind=kind)
    for selection in (selector(MESSAGE), asyncio.run(selector.acall(MESSAGE))):
        assert selection.tools == [STATUS, PERSON]
        assert selection.scores == {RETURN: 0, STATUS: 1, PERSON: 1}
        assert (selection.source, selection.basis) == ("lm", "verdict")
        assert selection.calls == (CALLS if kind in ("action", "json") else None)
    assert requests[0] == requests[1]


@KINDS
def test_every_style_can_choose_no_tool(kind):
    selection = selecting(NOTHING[kind], kind=kind)[0]("Hello")
    assert (selection.tools, selection.usage.calls) == ([], 1)


@KINDS
def test_an_unusable_reply_is_retried_once_with_the_reason_and_counted(kind):
    selector, requests = selecting(UNUSABLE[kind], BOTH[kind], kind=kind)
    selection = selector(MESSAGE)
    assert selection.tools == [STATUS, PERSON]
    assert (selection.usage.calls, selection.usage.malformed, selection.usage.retried) == (2, 1, 1)
    assert (UNUSABLE[kind] in [message.text for message in requests[1].messages]) == (kind != "grid")
    assert "cannot be used" in asked(requests[1]) and MESSAGE in asked(requests[1])


@KINDS
def test_two_unusable_replies_raise_rather_than_mean_no(kind):
    selector, requests = selecting(UNUSABLE[kind], UNUSABLE[kind], kind=kind)
    with pytest.raises(nlt.ReplyError, match="two tries") as caught:
        selector(MESSAGE)
    assert len(requests) == caught.value.usage.malformed == 2


@pytest.mark.parametrize("kind", ["names", "action", "json"])
def test_a_cut_off_list_is_not_taken_for_a_whole_one(kind):
    cut = response(BOTH[kind], finish_reason="length")
    with pytest.raises(nlt.ReplyError, match="cut off"):
        selecting(cut, cut, kind=kind)[0](MESSAGE)


def test_an_unusable_reply_is_not_served_again_from_the_cache():
    selector = nlt.Selector(TOOLS, lm=scripted_lm(["?", "?", grid_for(STATUS)], cache=True))
    with pytest.raises(nlt.ReplyError):
        selector(MESSAGE)
    assert selector(MESSAGE).tools == [STATUS]


@KINDS
def test_every_style_shows_the_same_descriptions_and_its_own_form_of_a_demo(kind):
    selector, requests = selecting(NOTHING[kind], kind=kind)
    calls = [call._asdict() for call in CALLS]
    selector.choice.demos = [dspy.Example(message=MESSAGE, tools=[STATUS, PERSON], calls=calls)]
    selector("Hello")
    assert all(f"{tool['name']}: {tool['description']}" in requests[0].system for tool in TOOLS)
    shown = requests[0].messages[1].text
    assert selecting(shown, kind=kind)[0](MESSAGE).tools == [STATUS, PERSON]


def test_a_demo_may_give_its_one_tool_without_a_list():
    selector, _ = selecting(kind="names")
    selector.choice.demos = [dspy.Example(message="Where is it?", tools=STATUS)]
    assert selector.messages("Hello")[2]["content"] == f"Tools: {STATUS}"


def test_the_grid_prompt_is_plain_text_with_the_name_and_context():
    selector, requests = selecting(grid_for())
    selector("Hello")
    prompt = prompt_of(requests[0])
    assert "Shoe Desk" in prompt and "a shoe shop" in prompt
    assert "{" not in prompt and "[[" not in prompt and "json" not in prompt.lower()
    assert not requests[0].config.stop and requests[0].config.max_tokens is None
    assert requests[0].messages[-1].role == "user"


def test_messages_is_the_prompt_that_a_call_sends():
    selector, requests = selecting(grid_for())
    history = [{"role": "user", "content": "I ordered boots"}, {"role": "assistant", "content": "Which order?"}]
    selector("41", history=history)
    assert [turn["content"] for turn in selector.messages("41", history)] == [requests[0].system, asked(requests[0])]
    assert asked(requests[0]).endswith("User: I ordered boots\nAssistant: Which order?\n\nMessage: 41")


@pytest.mark.parametrize(
    ("scale", "verdicts", "scores"),
    [
        ("yes_maybe_no", ["NO", "MAYBE", "YES"], [0, 0.5, 1]),
        ("three_level", ["CONFIDENCE: LOW", "CONFIDENCE: MEDIUM", "CONFIDENCE: HIGH"], [0, 0.5, 1]),
        ("five_point", ["1", "2", "4"], [0, 0.25, 0.75]),
    ],
)
def test_a_scale_scores_by_position(scale, verdicts, scores):
    selection = selecting(lines(*verdicts), scale=scale)[0](MESSAGE)
    assert (list(selection.scores.values()), selection.basis) == (scores, "scale")


def test_scores_come_from_the_verdicts_token_probabilities():
    chances = {RETURN: 0.2, STATUS: 0.9, PERSON: 0.55}
    selection = selecting(grid_reply(chances))[0](MESSAGE)
    assert selection.scores == pytest.approx(chances)
    assert (selection.tools, selection.basis) == ([STATUS, PERSON], "probabilities")


def test_spellings_of_a_verdict_add_up_and_other_tokens_do_not_count():
    tokens = [("Café –", {}), (" YES", {" YES": 0.4, " Yes": 0.2, " NO": 0.2, " perhaps": 0.2})]
    lm = scripted_lm([response("Café – YES", [("<think>Café – NO</think>", {}), *tokens])])
    assert nlt.Selector(["Café"], lm=lm)("Coffee?").scores == pytest.approx({"Café": 0.75})


def test_token_probabilities_on_a_scale_give_the_expected_position():
    lm = scripted_lm([response("Help – 5", [("Help – ", {}), ("5", {"5": 0.5, "3": 0.5})])])
    assert nlt.Selector(["Help"], lm=lm, style={"scale": "five_point"})("Help").scores == pytest.approx({"Help": 0.75})


def test_the_names_style_ranks_tools_that_were_nearly_named():
    tokens = [("Tools:", {}), (" Order", {" Order": 0.7, " Product": 0.3}), (" status", {})]
    selection = selecting(response(f"Tools: {STATUS}", tokens), kind="names")[0](MESSAGE)
    assert selection.scores[STATUS] > 0.5 > selection.scores[RETURN] > selection.scores[PERSON]


@KINDS
@pytest.mark.parametrize(("thinking", "said"), [("brief", "A parcel."), ("steps", "1. A parcel.\n2. A person.")])
def test_thinking_is_asked_for_and_returned(kind, thinking, said):
    selector, requests = selecting(f"Thinking: {said}\n{BOTH[kind]}", kind=kind, thinking=thinking)
    assert selector(MESSAGE).thinking == said
    assert "Thinking:" in requests[0].system
    assert ("1. <" in requests[0].system) == (thinking == "steps")


def test_thinking_is_not_asked_for_by_default():
    assert "Thinking" not in selecting()[0].messages("Hello")[0]["content"]


def test_a_reason_for_each_tool_is_returned():
    selector, requests = selecting(lines("NO (nothing came)", "YES (asks where)", "NO (no one named)"), reasons=True)
    assert selector(MESSAGE).reasons == {RETURN: "nothing came", STATUS: "asks where", PERSON: "no one named"}
    assert "reason" in requests[0].system


@pytest.mark.parametrize(("marker", "ending"), [("Over and out.", "\nOver and out."), (None, "<YES or NO>")])
def test_the_end_marker_can_be_changed_or_left_out(marker, ending):
    selector, requests = selecting(f"{lines('NO', 'YES', 'NO')}\n{marker or ''}", marker=marker)
    assert selector(MESSAGE).tools == [STATUS]
    assert requests[0].system.endswith(ending)


@pytest.mark.parametrize(
    ("listing", "shown"), [("none", 0), ("names", 1), ("lean", 2), ("full", 3)], ids=["none", "names", "lean", "full"]
)
def test_each_listing_shows_more_of_a_tool(listing, shown):
    system = selecting(listing=listing)[0].messages("Hello")[0]["content"]
    assert STATUS in system
    assert [part in system for part in ("where a parcel is", "order_id", '"properties"')] == [
        level < shown for level in range(3)
    ]


def test_a_closed_gate_ends_the_selection():
    selector, requests = selecting("Thinking: A greeting.\nAny tool needed – NO", gate=True)
    selection = selector("Hello")
    assert (selection.tools, selection.thinking, len(requests)) == ([], "A greeting.", 1)
    assert selection.scores == dict.fromkeys(NAMES, 0)
    assert all(name in requests[0].system for name in NAMES)


@KINDS
def test_an_open_gate_passes_its_reasoning_on(kind):
    selector, requests = selecting("Thinking: A lost parcel.\nAny tool needed – YES", BOTH[kind], kind=kind, gate=True)
    selection = selector(MESSAGE)
    assert (selection.tools, selection.usage.calls) == ([STATUS, PERSON], 2)
    assert "A lost parcel." in asked(requests[1])


@pytest.mark.parametrize("value", ["null", '"12345"'])
def test_a_value_that_the_conversation_lacks_is_reported_as_missing(value):
    selection = selecting(f"ACTION: {STATUS}(order_id={value})", kind="action")[0]("Where is my parcel?")
    assert (selection.tools, selection.calls) == ([STATUS], [Incomplete(STATUS, ("order_id",))])


def test_a_call_without_its_label_is_clarified_but_prose_means_no_tool():
    selector, _ = selecting(f'{STATUS}(order_id="41")', BOTH["action"], "Hello to you too!", kind="action")
    assert selector(MESSAGE).usage.retried == 1
    assert selector("Hello").tools == []


def test_tools_may_be_named_like_dspys_own_attributes():
    names = ["instructions", "fields", "signature", "items", "keys", "get", "message", "thinking", "退货", "查询"]
    selector = nlt.Selector(names, lm=scripted_lm([grid_reply(dict.fromkeys(names, 0.9))]))
    assert len(selector.choice.signature.output_fields.keys() - {"tools"}) == len(names)
    assert selector("All of them").tools == names


def test_a_fixed_threshold_and_max_tools_decide_over_the_verdicts():
    tools = [{"name": "a", "threshold": 0.2}, {"name": "b", "threshold": 0.95}, {"name": "c"}]
    lm = scripted_lm(lambda _: grid_reply({"a": 0.3, "b": 0.9, "c": 0.6}))
    assert nlt.Selector(tools, lm=lm)("Hello").tools == ["a", "c"]
    assert nlt.Selector(tools, lm=lm, max_tools=1)("Hello").tools == ["c"]


def test_contradictory_knobs_are_refused_at_once():
    with pytest.raises(nlt.InputError, match="belong to the grid"):
        selecting(kind="names", scale="five_point")


def test_task_keys_apply_to_a_program_too():
    program = nlt.Selector(TOOLS, lm="none").program
    assert nlt.Selector(program, lm="none", reply_tokens=60).program.task.reply_tokens == 60
