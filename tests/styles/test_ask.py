import dspy
import pytest
from support import world
from support.command import at
from support.command import nlt as command
from support.scripted import NAMES, STATUS, TOOLS, asked, grid_text, response, scripted_lm
from support.server import ChatServer

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.concurrency import blocking
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.lm.sending import Usage
from nlt_dspy.tools.tool import Tool


def test_a_server_gets_a_short_request_for_each_tool_over_one_prefix():
    def reply(request):
        said, chance = ("Yes", 0.8) if STATUS in asked(request) else ("No", 0.1)
        return response(said, [(said, {"Yes": chance, "No": 1 - chance})])

    lm = scripted_lm(reply)
    selection = nlt.Selector(TOOLS, lm=lm, style="ask")("Where is it?")
    assert selection.scores == pytest.approx(dict(zip(NAMES, [0.1, 0.8, 0.1], strict=True)))
    assert (selection.tools, selection.usage.calls, selection.basis) == ([STATUS], 3, "probabilities")
    assert len({(sent.system, asked(sent).rpartition("\n")[0]) for sent in lm.engine.requests}) == 1
    assert all(asked(sent).endswith("Reply with one word.") for sent in lm.engine.requests)


@pytest.mark.parametrize(
    ("text", "needed"), [("**Yes**", True), ("no.", False), ("<think>No</think>YES, it does", True)]
)
def test_an_answer_may_be_marked_up(text, needed):
    assert bool(nlt.Selector(TOOLS[:1], lm=scripted_lm([text]), style="ask")("Hi").tools) is needed


@pytest.mark.parametrize("text", ["Yes or No", "Not sure", "No idea", "Maybe"])
def test_an_unclear_answer_is_never_no(text):
    with pytest.raises(nlt.ReplyError):
        nlt.Selector(TOOLS[:1], lm=scripted_lm([text] * 2), style="ask")("Hi")


@pytest.mark.slow
def test_a_dry_run_and_a_cap_count_each_question():
    flags = world.task_folder(train=20, test=5), "--style", "ask", "--optimizer", "none", "--no-track", "--json"
    with ChatServer(["No"]) as server:
        estimate = command("compile", *flags, "--dry-run", *at(server)).json["calls"]
        assert command("compile", *flags, *at(server)).json["calls"] == len(server.requests) == estimate == 75
        assert command("compile", *flags, "--max-calls", "60", *at(server)).json["calls"] <= 60


def test_the_grids_form_has_a_line_for_every_tool():
    system = nlt.Selector(TOOLS).messages("Hi")[0]["content"]
    assert all(f"\n{name} – <YES or NO>" in system for name in NAMES)


def test_without_logprobs_auto_tries_a_scale():
    def reply(request):
        """It says YES to everything, yet knows how sure it is."""
        chances = world.chances("dosh", asked(request))
        if "from 1 for" in request.system:
            return "\n".join(f"{name} – {5 if chance > 0.5 else 3}" for name, chance in chances.items())
        return grid_text(dict.fromkeys(chances, True))

    tuned = lab.compile(world.selector(scripted_lm(reply)), world.rows(), track=False, progress=False)
    assert (tuned("a parcel").basis, tuned("a parcel").tools) == ("scale", ["Parcel"])


@pytest.mark.parametrize(("size", "whole"), [(50, True), (51, False)])
def test_a_shortlist_limits_the_questions_and_a_small_catalog_stays_cached(size, whole):
    tools = [Tool(name=f"Tool {number}", description=f"does job {number}.") for number in range(size)]
    lm = scripted_lm(lambda request: "No")
    selector = nlt.Selector(tools, lm=lm, style="ask")
    for shortlist in (tools[:2], tools[2:4]):
        reading = blocking(selector.lm_scores(lm, Conversation("Hi"), shortlist, Usage()))
        assert list(reading.scores) == [tool.name for tool in shortlist]
    [system] = {sent.system for sent in lm.engine.requests}
    assert ("does job 49." in system, "does job 3." in asked(lm.engine.requests[-1])) == (whole, not whole)


@pytest.mark.parametrize(("style", "whole"), [("ask", False), ("grid", False), ("json", True)])
def test_only_a_style_that_writes_calls_sees_all_of_an_earlier_result(style, whole):
    call = {"id": "1", "type": "function", "function": {"name": STATUS, "arguments": "{}"}}
    turns = [
        {"role": "user", "content": "Where is it?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": f"first {'so ' * 200}middle {'so ' * 200}last"},
    ]
    selector = nlt.Selector(TOOLS, style=style)
    later, resumed = (selector.messages(message, turns)[-1]["content"] for message in ("Cancel it", "Where is it?"))
    assert ("first" in later, "middle" in later, "last" in later) == (True, whole, True)
    assert "middle" in resumed


def test_a_reply_is_asked_about_in_other_words_than_a_first_message():
    history = [{"role": "assistant", "content": "Shall I look it up?"}]
    selector = nlt.Selector(TOOLS, style="ask")
    selector.choice.demos = [dspy.Example(message="Go ahead", history=history, tools=[STATUS])]
    *_, demo, _, first = (turn["content"] for turn in selector.messages("Where is it?"))
    assert "ask for what this tool does" in first
    assert "call for the tool" in demo
    assert "call for the tool" in selector.messages("Yes, please", history)[-1]["content"]
