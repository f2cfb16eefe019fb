"""The screen, fitted for real on the shop sample. Where there is an LM, it is scripted."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from dspy import lm15
from support.command import SHOP
from support.scripted import asked, grid_reply, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.lab.measuring.evaluation import side_by_side

pytestmark = pytest.mark.model
QUIET = {"track": False, "progress": False}
TRAIN, TEST = (
    [json.loads(line) for line in (SHOP / f"{name}.jsonl").read_text().splitlines()] for name in ("train", "test")
)
LABELS = {row["message"]: row["tools"] for row in TRAIN + TEST}
RETURN, STATUS, PERSON = "Product return", "Order status", "Contact an agent"


def knowing(request):
    """Right about every row of the sample, for the tools that it is shown."""
    listing, _, message = asked(request).rpartition("Message: ")
    shown = re.findall(r"^- (.*?):", listing if "Tools, and" in listing else request.system, re.M)
    return grid_reply({name: 0.95 if name in LABELS.get(message, ()) else 0.05 for name in shown})


def shop(lm, extra=(), **task):
    return nlt.Selector([*nlt.load(SHOP).tools, *extra], lm=lm, **task)


@pytest.fixture(scope="module")
def alone(shop_program):
    return nlt.load(shop_program)


@pytest.fixture(scope="module")
def cascade(tmp_path_factory):
    path = tmp_path_factory.mktemp("cascade") / "shop.json"
    # Beside a model that is never wrong, the default loss leaves the screen hardly a row.
    lab.compile(shop(scripted_lm(knowing), screen={"max_loss": 0.04}), TRAIN, **QUIET).save(path)
    return path


def test_rows_improve_on_the_descriptions_alone(alone):
    untuned, tuned = (lab.evaluate(selector, TEST, **QUIET).micro_f1 for selector in (shop("none"), alone))
    assert 0.5 < untuned < tuned
    assert tuned > 0.85


def test_three_requests_in_three_sentences_all_score(alone):
    selection = alone("I'd like to send these boots back. Where has my laptop got to? Please have someone phone me.")
    assert (selection.tools, selection.source) == ([RETURN, STATUS, PERSON], "screen")


@pytest.mark.parametrize(
    "filler", ["The weather was lovely all through the week. ", "and the weather was lovely all week "]
)
def test_the_end_of_a_long_message_counts(alone, filler):
    assert PERSON not in alone(filler * 200).tools
    assert PERSON in alone(filler * 200 + "\nI want to speak to a real person.").tools


def test_history_gives_a_short_reply_its_meaning(alone):
    offer = [{"role": "assistant", "content": "Shall I cancel your order?"}]
    assert alone("Yes, go ahead", offer).tools == ["Cancel order"]
    assert alone("Yes, go ahead").tools == alone("No thanks, goodbye", offer).tools == []


def test_rows_that_all_need_a_tool_do_not_make_it_call_one_for_everything():
    tuned = lab.compile(shop("none"), [row for row in TRAIN if len(row["tools"]) == 1], **QUIET)
    idle = ["Cheers, have a good evening", "Who painted the Mona Lisa?", "My dog loves the beach", "Hey there"]
    assert [tuned(message).tools for message in idle] == [[]] * 4
    assert tuned("Where is my parcel?").tools == [STATUS]


def test_tools_with_three_rows_or_none_still_work():
    rows = [row for row in TRAIN if "Discounts" not in row["tools"]] + [
        r for r in TRAIN if r["tools"] == ["Discounts"]
    ][:3]
    tuned = lab.compile(
        shop("none", [{"name": "Opening hours", "description": "when the shop opens and closes"}]), rows, **QUIET
    )
    assert tuned("Do you have a promo code for me?").tools == ["Discounts"]
    assert tuned("What are your opening hours on Sunday?").tools == ["Opening hours"]


def test_a_tool_added_after_the_compile_is_scored_and_the_others_keep_their_weights(alone):
    alone.save("shop.json")
    with pytest.warns(nlt.StaleWarning, match="Opening hours"):
        wider = nlt.load(
            "shop.json", tools=[{"name": "Opening hours", "description": "when the shop opens"}, *alone.tools]
        )
    assert wider("What are your opening hours on Sunday?").tools == ["Opening hours"]
    assert wider("Where is my parcel?").tools == [STATUS]


@pytest.mark.parametrize("is_good", [True, False])
def test_with_few_answers_the_better_of_model_and_screen_ships_and_both_figures_are_shown(is_good, capsys):
    names = [tool.name for tool in nlt.load(SHOP).tools]
    lm = scripted_lm(knowing if is_good else lambda _: grid_reply(dict.fromkeys(names, 0.9)))
    tuned = lab.compile(shop(lm), TRAIN[:150], max_calls=25, track=False)
    assert tuned("Where is my parcel?").source == ("lm" if is_good else "screen")
    said = " ".join(capsys.readouterr().err.split())
    by_lm, by_screen = map(float, re.search(r"its micro-F1 is (\S+), and the screen's is (\S+)\. ", said).groups())
    assert (by_lm > by_screen) == is_good


def test_max_tools_keeps_the_likeliest():
    selection = shop("none", max_tools=1)("I want a refund for these boots. Is there a discount code?")
    assert selection.tools == [max(selection.scores, key=selection.scores.get)]


def test_a_new_process_selects_with_numpy_alone(alone):
    alone.save("shop.json")
    code = """import json, sys, nlt_dspy
scores = nlt_dspy.load("shop.json")("Where is my parcel?").scores
print(json.dumps([scores, sorted({"sklearn", "scipy", "mlflow", "datasets", "torch"} & set(sys.modules))]))"""
    scores, heavy = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert (scores, heavy) == (pytest.approx(alone("Where is my parcel?").scores, abs=1e-5), [])


def test_sure_messages_never_reach_the_lm_and_little_is_lost(cascade):
    lm = scripted_lm(knowing)
    run = lab.evaluate(
        nlt.load(cascade, lm), [{key: row[key] for key in ("message", "tools")} for row in TEST], **QUIET
    )
    assert len(lm.engine.requests) == sum(row.source != "screen" for row in run.outcomes) < len(TEST)
    assert run.micro_f1 > 0.94


def test_four_lines_stand_side_by_side(cascade):
    run = lab.evaluate(nlt.load(cascade, scripted_lm(knowing)), TEST, compare=True, **QUIET)
    shares = {line.name: line.metrics["lm_share"] for line in side_by_side(run)}
    assert shares == {"LM untuned": 1, "LM compiled": 1, "Screen alone": 0, "Both": run.metrics["lm_share"]}


def test_the_screen_stands_in_for_a_model_that_is_down_only_if_asked(cascade):
    down, unsure = scripted_lm(lambda _: lm15.ServerError("down")), "Hmm, about that order, or maybe the other thing"
    assert nlt.load(cascade, down, fallback=True)(unsure).source == "fallback"
    with pytest.raises(nlt.ModelError):
        nlt.load(cascade, down)(unsure)


def test_a_weak_lm_is_combined_with_the_screen():
    chances = {tool.name: 0.6 for tool in nlt.load(SHOP).tools}

    def vague(request):
        return grid_reply(chances)

    tuned = lab.compile(shop(scripted_lm(vague), screen="on"), TRAIN[:120], optimizer="none", **QUIET)
    run = lab.evaluate(tuned, TEST, **QUIET)
    assert {row.source for row in run.outcomes} == {"both", "screen"}
    assert run.micro_f1 > 0.7


@pytest.mark.parametrize(
    ("known", "said"),
    [(TRAIN + TEST, []), ([], ["that"])],
    ids=["all", "none"],
)
def test_a_model_that_adds_nothing_is_pointed_out_once(known, said, capsys):
    labels, names = {row["message"]: row["tools"] for row in known}, [tool.name for tool in nlt.load(SHOP).tools]

    def partly(request):
        needed = labels.get(asked(request).rpartition("Message: ")[2], ())
        return grid_reply({name: 0.95 if name in needed else 0.05 for name in names})

    selector = shop(scripted_lm(partly), screen="on")
    lab.compile(selector, TRAIN[:120], test=TEST, optimizer="none", track=False)
    told = " ".join("".join(capsys.readouterr()).split())
    assert re.findall(r"adds nothing to the screen (\w+)", told) == said
    assert told.count("--model none") == len(said)


def test_the_screen_can_be_turned_off():
    lab.compile(shop(scripted_lm(knowing), screen="off"), TRAIN[:60], **QUIET).save("shop.json")
    assert "screen" not in json.loads(Path("shop.json").read_text())


def test_a_shortlist_keeps_the_prompt_short_and_its_start_the_same():
    extra = [{"name": f"Ledger {n}", "description": f"accounts of branch {n}", "always": n == 7} for n in range(40)]
    lm = scripted_lm(knowing)
    tuned = lab.compile(shop(lm, extra, screen={"shortlist": 2}), TRAIN[:100], optimizer="labeled", **QUIET)
    first, second = tuned.messages("Where is my parcel?"), tuned.messages("Get me a human")
    assert first[:-1] == second[:-1]
    shown = re.findall(r"^- (.*?):", first[-1]["content"], re.M)
    assert (len(shown), {STATUS, "Ledger 7"} <= set(shown)) == (3, True)
    lost = {"message": "Where is my parcel?", "tools": ["Ledger 3"]}
    assert lab.evaluate(tuned, [lost], **QUIET).per_tool["Ledger 3"] | {"threshold": 0} == {
        "precision": 0,
        "recall": 0,
        "f1": 0,
        "support": 1,
        "calls": 0,
        "threshold": 0,
    }
