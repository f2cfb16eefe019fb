import re

import dspy
import pytest
from support import world
from support.scripted import asked, grid_reply, grid_text, prompt_of, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.lab.optimizers import tier_for


def long_search(name):
    return pytest.param(name, marks=pytest.mark.slow)


def compiled(selector, **settings):
    lab.compile(selector, world.rows(), track=False, progress=False, **settings).save("desk.json")
    return nlt.load("desk.json", world.model())


@pytest.mark.parametrize("name", ["labeled", "bootstrap", "random-search", "knn", "describe", "auto"])
@pytest.mark.model
def test_the_gain_reaches_the_reloaded_artifact(name):
    selector = world.selector()
    assert compiled(selector, optimizer=name)(world.SLANG).tools == ["Refund"]
    assert selector(world.SLANG).tools == []


@pytest.mark.parametrize("name", ["copro", long_search("mipro"), long_search("simba"), "gepa", "describe"])
def test_a_teachers_wording_reaches_the_reloaded_artifact(name):
    teacher = world.model("scripted/teacher")
    tuned = compiled(world.selector(), optimizer=name, teacher=teacher)
    assert tuned(world.SLANG).tools == ["Refund"]
    assert name in ("mipro", "simba") or world.HINT in tuned.messages("Hi")[0]["content"]


def test_the_teacher_bootstraps():
    teacher = world.model("scripted/teacher")
    compiled(world.selector(), optimizer="bootstrap", teacher=teacher)
    assert len(teacher.engine.requests) >= 4
    assert all(prompt_of(request).startswith("You choose tools") for request in teacher.engine.requests)


@pytest.mark.parametrize("slow", [False, True])
def test_by_default_a_model_is_its_own_teacher_unless_it_is_a_small_one(slow):
    lm = scripted_lm(told_only)
    lm.engine.declared_capabilities = {"slow": slow}
    tuned = lab.compile(world.selector(lm), world.rows(40), keep_style=True, track=False, progress=False)
    assert (tuned.program.steps["select"].instructions == world.HINT) != slow


def test_describe_changes_only_the_confused_description():
    tools = [
        {"name": name, "description": text, "parameters": {"type": "object"}} for name, text in world.TOOLS.items()
    ]
    tuned = compiled(world.selector(tools=tools), optimizer="describe")
    prompt = tuned.messages("Hi")[0]["content"]
    assert f"- Refund: {world.HINT}" in prompt
    assert "- Parcel: where a delivery is\n" in prompt
    assert tuned.tools == nlt.read_tools(tools)


@pytest.mark.parametrize(("lead", "built_on"), [(1.0, False), (2.0, True)])
def test_later_optimizers_build_on_new_descriptions_only_after_a_clear_lead(monkeypatch, lead, built_on):
    seen = []

    class Looking:
        def compile(self, student, trainset):
            seen.append(student.program.descriptions)
            return student

    monkeypatch.setattr("nlt_dspy.lab.optimizers.candidates.lead", lambda gains, rows: lead)
    compiled(world.selector(), optimizer=["describe", Looking()])
    assert [bool(descriptions) for descriptions in seen] == [built_on]


@pytest.mark.model
def test_knn_makes_one_call_and_shows_the_nearest_rows_last():
    tuned = compiled(world.selector(), optimizer="knn", demos=2)
    before = len(tuned.get_lm().engine.requests)
    tuned("a note about my parcel")
    assert len(tuned.get_lm().engine.requests) == before + 1
    turns = tuned.messages("a note about my parcel")
    assert len(turns) == 6
    assert "about a parcel" in turns[-3]["content"]


@pytest.mark.model
def test_knn_never_shows_a_message_as_its_own_demo():
    message = world.rows()[0]["message"]
    turns = compiled(world.selector(), optimizer="knn").messages(message.upper())
    assert not any(message in turn["content"] for turn in turns)


def test_a_dspy_optimizer_object_works_and_its_model_is_capped_too():
    proposer = world.model("scripted/teacher")
    optimizer = dspy.COPRO(proposer, lab.metric, breadth=2, depth=1)
    assert compiled(world.selector(), optimizer=optimizer)(world.SLANG).tools == ["Refund"]
    assert optimizer.prompt_model is proposer
    lm, proposer = world.model(), world.model("scripted/teacher")
    with pytest.warns(UserWarning, match="cap"):
        compiled(world.selector(lm), optimizer=dspy.COPRO(proposer, lab.metric, breadth=500), max_calls=90)
    assert len(lm.engine.requests) + len(proposer.engine.requests) <= 90


def test_optimizers_in_a_list_build_on_each_other(capsys):
    def needs_both(request):
        if not (prompt := prompt_of(request)).startswith("You choose tools"):
            return world.proposal(prompt)
        *earlier, message = prompt.split("Message: ")
        scores = world.chances(earlier[0], message)  # Slang only counts in the system prompt.
        return grid_reply(scores | ({} if len(earlier) > 1 else {"Parcel": 0.0}))

    lm = scripted_lm(needs_both)
    tuned = lab.compile(world.selector(lm), world.rows(), optimizer=["describe", "labeled"], track=False)
    assert tuned("my dosh and a parcel").tools == ["Refund", "Parcel"]
    outcomes = re.findall(r"\d (\w+).* rows\): (.+)", capsys.readouterr().err)
    assert outcomes == [("describe", "kept as part of the winner"), ("labeled", "kept")]


@pytest.mark.parametrize("name", ["labeled", "bootstrap", long_search("random-search")])
def test_demos_cover_each_tool_and_no_tool(name):
    rare = [row for row in world.rows(120) if "Parcel" not in row["tools"]] + world.rows(2)[1:]
    any_demo_helps = scripted_lm(lambda r: grid_reply(world.chances("dosh" * (len(r.messages) > 1), asked(r))))
    tuned = lab.compile(world.selector(any_demo_helps), rare, optimizer=name, demos=4, track=False, progress=False)
    answers = [turn["content"] for turn in tuned.messages("Hi") if turn["role"] == "assistant"]
    assert all(any(f"{tool} – YES" in answer for answer in answers) for tool in world.TOOLS)
    assert any("YES" not in answer for answer in answers)


def test_the_untuned_prompt_is_kept_when_demos_make_it_worse(capsys):
    def distracted(request):
        return grid_reply(dict.fromkeys(world.TOOLS, 0.6)) if len(request.messages) > 1 else world.reply(request)

    selector = world.selector(scripted_lm(distracted))
    tuned = lab.compile(selector, world.rows(), optimizer="labeled", track=False)
    assert tuned.messages("Hi") == selector.messages("Hi")
    assert "Nothing beat the untuned prompt" in capsys.readouterr().err


def test_a_hopeless_candidate_is_dropped_after_a_few_rows():
    def distracted(request):
        return grid_reply(dict.fromkeys(world.TOOLS, 0.6)) if len(request.messages) > 1 else world.reply(request)

    lm = scripted_lm(distracted)
    lab.compile(world.selector(lm), world.rows(180), optimizer="labeled", track=False, progress=False)
    assert sum(len(request.messages) > 1 for request in lm.engine.requests) == 24


def test_auto_changes_to_names_when_only_that_works():
    def names_only(request):
        return world.reply(request) if "Tools: <the names" in request.system else "I would rather not say."

    tuned = lab.compile(world.selector(scripted_lm(names_only)), world.rows(), track=False, progress=False)
    assert tuned(world.SLANG).tools == ["Refund"]


def test_an_optimizer_that_the_model_cannot_drive_costs_a_note(capsys):
    lab.compile(world.selector(), world.rows(), optimizer="copro", teacher=scripted_lm(lambda _: "Hmm."), track=False)
    printed = capsys.readouterr()
    assert "copro gave no candidate" in printed.err
    assert printed.out == ""


def test_the_metric_is_partial_for_search_strict_for_bootstrap_and_verbal_for_gepa():
    selector, example = world.selector(), dspy.Example(tools=["refund", "Human"])
    with dspy.context(trace=[]):
        prediction = selector("a parcel and a human")
        trace = dspy.settings.trace
    assert 0.3 < lab.metric(example, prediction) < 0.6
    assert lab.metric(example, prediction, trace) is False
    assert lab.metric(example, None) == 0
    feedback = lab.metric(example, prediction, trace, "choice", trace).feedback
    assert "Missed: Refund (getting money back)" in feedback
    assert "Wrongly chosen: Parcel (where a delivery is)" in feedback


def test_an_unknown_optimizer_is_refused_with_the_nearest():
    with pytest.raises(nlt.InputError, match="Did you mean 'gepa'"):
        compiled(world.selector(), optimizer="geppa")


def mixes_up_refund_and_human(request):
    """Takes "dosh" for Human until the prompt explains it."""
    context, message = prompt_of(request).removesuffix(asked(request)), asked(request)
    mistaken = {"Human": 0.9} if "dosh" in message and "dosh" not in context else {}
    return grid_text(world.chances(context, message) | mistaken)


def test_the_teacher_of_a_description_sees_its_mistakes_its_right_rows_and_its_neighbour():
    teacher = world.model("scripted/teacher")
    compiled(world.selector(scripted_lm(mixes_up_refund_and_human)), optimizer="describe", teacher=teacher)
    prompts = [prompt_of(request) for request in teacher.engine.requests]
    refund, human = (next(text for text in prompts if f"The tool is {name}:" in text) for name in ("Refund", "Human"))
    assert "dosh" in refund and "(chosen: Human)" in refund and "(needed: Refund)" in human
    assert "a refund and a human" in refund.split("These need it too")[1].split("It is confused")[0]
    assert "Human: speaking to a person" in refund
    assert not any(words in text for text in prompts for words in ("parcel", "weather", "lunch"))


def test_the_teacher_of_instructions_sees_only_rows_about_the_confused_tools():
    teacher = scripted_lm(lambda _: "```\nSomething else.\n```")
    compiled(world.selector(scripted_lm(mixes_up_refund_and_human)), optimizer="gepa", teacher=teacher)
    prompts = [prompt_of(request) for request in teacher.engine.requests]
    shown = next(text for text in prompts if "better instructions" in text).split("Here is how it did")[1]
    assert "Missed: Refund" in shown and "Wrongly chosen: Human" in shown and "The selection is right" in shown
    assert not any(f"about {words}" in shown for words in ("a parcel", "the weather", "lunch", "football"))


def test_a_draft_is_not_judged_by_the_thresholds_of_the_prompt_before():
    def leans_to_yes_until_told(request):
        scores = world.chances(request.system, asked(request))
        return grid_reply(scores if "dosh" in request.system else {name: p**0.02 for name, p in scores.items()})

    selector, teacher = world.selector(scripted_lm(leans_to_yes_until_told)), world.model("scripted/teacher")
    tuned = lab.compile(selector, world.rows(120), optimizer="describe", teacher=teacher, track=False, progress=False)
    assert tuned(world.SLANG).tools == ["Refund"]


def test_a_teacher_cannot_quote_a_users_long_number():
    rows = [row | {"message": f"{row['message']}, order A-{7000 + n}"} for n, row in enumerate(world.rows())]
    teacher = scripted_lm(lambda _: "```\nSomething else.\n```")
    lab.compile(world.selector(), rows, optimizer="gepa", teacher=teacher, track=False, progress=False)
    shown = " ".join(map(prompt_of, teacher.engine.requests))
    assert "order A-####" in shown and "A-70" not in shown


def test_descriptions_that_mend_nothing_cost_no_validation(capsys):
    teacher = scripted_lm(lambda _: "```\nSomething else.\n```")
    tuned = lab.compile(world.selector(), world.rows(), optimizer="describe", teacher=teacher, track=False)
    assert not tuned.program.descriptions and "did no better" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gepa", "describe", "copro"])
def test_a_teachers_thinking_never_reaches_the_program(name):
    def thinks_aloud(request):
        draft = world.proposal(prompt_of(request)).replace(world.HINT, "DRAFT dosh")
        return f"<think>\n{draft}\nNo, that is worse.\n</think>\n\n{world.proposal(prompt_of(request))}"

    text = compiled(world.selector(), optimizer=name, teacher=scripted_lm(thinks_aloud)).program.to_text()
    assert world.HINT in text and "DRAFT" not in text and "think>" not in text


def told_only(request):
    """It learns nothing from demos or descriptions: only instructions can teach it the rule."""
    if not (prompt := prompt_of(request)).startswith("You choose tools"):
        return f"```\n{world.HINT}\n```" if "dosh" in prompt and "better instructions" in prompt else "```\nHm.\n```"
    scores = world.chances("dosh" if world.HINT in request.system else "", asked(request))
    return grid_reply(scores) if "Tools: <the names" not in request.system else "Tools: none"


@pytest.mark.slow
def test_the_default_compile_finds_a_rule_that_shows_in_20_of_1000_rows(capsys):
    plain = [row for row in world.rows(1300) if "dosh" not in row["message"]][:980]
    rare = [{"message": f"Case {number}: my dosh", "tools": ["Refund"]} for number in range(20)]
    lm = scripted_lm(told_only)
    calls = lab.estimate(world.selector(lm), plain + rare).calls
    tuned = lab.compile(world.selector(lm), plain + rare, track=False, threads=1)
    assert len(lm.engine.requests) <= calls
    assert tuned(world.SLANG).tools == ["Refund"]
    said = capsys.readouterr().err
    assert f"+ instructions: {world.HINT}" in said and re.search(r"\+0\.0\d\d gepa \(\d+ rows\): kept", said)
    assert re.search(r"0\.000 labeled demos \(\d+ rows\): did not win", said)


def test_one_search_mends_both_the_instructions_and_a_description():
    def pupil(request):
        knows = {"dosh": "RULE" in request.system, "box": "a box" in request.system}
        scores = world.chances("dosh" if knows["dosh"] else "", message := asked(request))
        return grid_reply(scores | ({"Parcel": 0.9} if knows["box"] and "box" in message else {}))

    def teach(request):
        prompt = prompt_of(request)
        return f"```\n{'RULE' if 'better instructions' in prompt else 'a box' if 'is Parcel' in prompt else ''}\n```"

    rows = world.rows(90) + [{"message": f"Box {number}: my box", "tools": ["Parcel"]} for number in range(24)]
    selector, teacher = world.selector(scripted_lm(pupil)), scripted_lm(teach, "scripted/teacher")
    tuned = lab.compile(selector, rows, optimizer="gepa", teacher=teacher, track=False, progress=False)
    assert (tuned.program.steps["select"].instructions, tuned.program.descriptions) == ("RULE", {"Parcel": "a box"})
    assert "The model gave it a chance of" in prompt_of(teacher.engine.requests[0])


@pytest.mark.parametrize(("budget", "candidates"), [("light", 6), ("medium", 12), ("heavy", 18)])
def test_a_budget_is_at_least_that_of_dspy(budget, candidates):
    tier, stock = tier_for(budget, slow=False), dspy.GEPA(lab.metric, auto=budget, reflection_lm=world.model())
    assert tier.gepa_calls(tier.checks) >= stock.auto_budget(1, candidates, tier.checks)


def test_the_estimate_grows_with_the_budget_and_a_cap_bounds_it():
    selector, rows = world.selector(), world.rows(1500)
    light, medium, heavy = (lab.estimate(selector, rows, budget=name).calls for name in ("light", "medium", "heavy"))
    assert light < medium < heavy
    assert lab.estimate(selector, rows, budget="heavy", max_calls=500).calls <= 500


def test_the_metric_takes_a_prediction_with_no_scores():
    example = dspy.Example(tools=["refund"])
    assert lab.metric(example, dspy.Prediction(tools=["Refund"])) == 1
    assert lab.metric(example, dspy.Prediction(tools=[]), [], "choice", []).feedback.startswith("Missed: refund")


@pytest.mark.model
def test_where_the_screen_answers_most_rows_gepa_reads_only_the_others():
    def rows_shown(screen):
        lm = world.model()
        lab.compile(world.selector(lm, screen=screen), world.rows(100), optimizer="gepa", track=False, progress=False)
        prompts = " ".join(prompt_of(request) for request in lm.engine.requests if request.system is None)
        return len(set(re.findall(r"Note \d+", prompts)))

    assert rows_shown("on") < rows_shown("off") / 2  # The screen learns the slang itself, and doubts only a few rows.
