from typing import Literal

import dspy
import pytest
from dspy.utils.callback import BaseCallback
from support import world
from support.scripted import grid_reply, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.styles.grid import Grid

TOOLS = [{"name": "Order status", "description": "where an order is"}, {"name": "Refund", "description": "money back"}]
ANSWER = grid_reply({"Order status": 0.9, "Refund": 0.1})


def everything_in(request):
    return "\n".join([request.system, *(message.text for message in request.messages)])


@pytest.mark.parametrize(
    ("scale", "values"), [("yes_no", Literal["YES", "NO"]), ("three_level", Literal["HIGH", "MEDIUM", "LOW"])]
)
def test_each_tool_is_a_typed_output_field_with_its_description(scale, values):
    fields = nlt.Selector(TOOLS, style={"scale": scale}).choice.signature.output_fields
    assert {name: (field.annotation, field.json_schema_extra["desc"]) for name, field in fields.items()} == {
        "use_order_status": (values, "where an order is"),
        "use_refund": (values, "money back"),
        "tools": (list, "the names of the tools that are needed"),
    }


@pytest.mark.parametrize("style", ["grid", "ask", "names", "action", "json"])
@pytest.mark.parametrize("field", ["use_refund", "message"])
def test_a_changed_signature_reaches_the_prompt_and_is_saved(style, field):
    selector = nlt.Selector(TOOLS, style=style, lm=scripted_lm([]))
    before, [predictor] = selector.messages("Hi"), selector.predictors()
    assert predictor.signature and selector.messages("Hi") == before
    predictor.signature = predictor.signature.with_instructions("Be strict.").with_updated_fields(field, desc="in euro")
    prompt = str(selector.messages("Hi"))
    assert "Be strict." in prompt and prompt.count("in euro") == 1
    selector.save("saved.json")
    assert nlt.load("saved.json", scripted_lm([])).messages("Hi") == selector.messages("Hi")


def test_the_selectors_predictor_is_called_like_any_other():
    lm = scripted_lm(lambda request: ANSWER)
    [predictor] = nlt.Selector(TOOLS, lm=lm).predictors()
    assert dict(predictor(message="Where is it?")) == {
        "use_order_status": "YES",
        "use_refund": "NO",
        "tools": ["Order status"],
    }
    other, demo = scripted_lm(lambda request: ANSWER), dspy.Example(message="Pay me back", tools=["Refund"])
    predictor(message="Where is it?", history=[], lm=other, demos=[demo], config={"temperature": 0.5})
    [sent] = other.engine.requests
    assert "Pay me back" in everything_in(sent) and sent.config.temperature == 0.5
    narrowed = predictor(message="Where is it?", signature=predictor.signature.delete("use_refund"))
    assert dict(narrowed) == {"use_order_status": "YES", "tools": ["Order status"]}
    assert "money back" not in everything_in(lm.engine.requests[-1])


def test_what_a_predictor_cannot_use_is_refused_by_name():
    [predictor] = nlt.Selector(TOOLS, lm=scripted_lm([ANSWER])).predictors()
    with pytest.raises(nlt.InputError, match="question: is no input"):
        predictor(question="Hi")
    with pytest.raises(nlt.InputError, match="'mood' was added"):
        predictor(message="Hi", signature=predictor.signature.append("mood", dspy.OutputField()))


def test_the_gate_the_argument_step_and_the_responder_follow_the_same_pattern():
    def order_status(order_id: str) -> str:
        return "Shipped"

    lm = scripted_lm(["Any tool needed – YES", '[{"order_id": "A17"}]', "It has shipped."])
    agent = nlt.Agent(nlt.Selector(TOOLS, lm=lm, style={"gate": True}), [order_status]).deepcopy()
    assert agent.selector.gate(message="Where is A17?").use_any_tool_needed == "YES"
    agent.arguments.signature = agent.arguments.signature.with_updated_fields("calls", desc="ids in capitals")
    found = agent.arguments(message="Where is A17?", tool="Order status")
    assert found.calls == [{"name": "Order status", "arguments": {"order_id": "A17"}}]
    respond = agent.responder.respond
    respond.signature = respond.signature.with_updated_fields("text", desc="in French")
    assert respond(message="Where is A17?", results={"Order status": "Shipped"}, lm=lm).text == "It has shipped."
    assert "ids in capitals" in lm.engine.requests[1].system and "in French" in lm.engine.requests[2].system


def test_demos_on_a_selector_with_no_model_give_a_warning():
    with pytest.warns(UserWarning, match="no model, so demos can never act"):
        dspy.LabeledFewShot().compile(world.selector("none"), trainset=[dspy.Example(message="Hi", tools=[])])


def test_an_agents_responder_called_alone_has_the_agents_model_and_name():
    lm = scripted_lm(lambda request: "It has shipped.")
    agent = nlt.Agent(nlt.Selector(TOOLS, lm=lm, name="Depot")).deepcopy()
    assert agent.responder.get_lm().model == lm.model
    assert agent.responder.respond(message="Where is A17?", results={}).text == "It has shipped."
    assert lm.engine.requests[-1].system.startswith("You are Depot.")
    with pytest.raises(nlt.InputError, match="needs a model"):
        nlt.Agent(nlt.Selector(TOOLS, lm="none")).responder.respond(message="Hi")


def test_a_change_that_a_save_would_lose_is_refused():
    [predictor] = nlt.Selector(TOOLS).predictors()
    with pytest.raises(nlt.InputError, match="'use_refund' is missing"):
        predictor.signature = predictor.signature.delete("use_refund")
    with pytest.raises(nlt.InputError, match="'use_refund' must keep its type"):
        predictor.signature = predictor.signature.with_updated_fields("use_refund", type_=bool)


def test_a_call_takes_a_signature_as_text():
    lm = scripted_lm([ANSWER])
    [predictor] = nlt.Selector(TOOLS, lm=lm).predictors()
    assert dict(predictor(message="Hi", signature="message -> use_order_status")) == {"use_order_status": "YES"}
    prompt = everything_in(lm.engine.requests[0])
    assert "where an order is" in prompt and "${" not in prompt
    with pytest.raises(nlt.InputError, match="no tool's field"):
        predictor(message="Hi", signature="message -> answer")


def test_a_field_that_is_described_again_after_loading_has_one_description():
    selector = nlt.Selector(TOOLS, lm=scripted_lm([]))
    for text in ("in Danish", "in Welsh"):
        selector.choice.signature = selector.choice.signature.with_updated_fields("message", desc=text)
        selector.save("saved.json")
        selector.load("saved.json")
    prompt = str(selector.messages("Hi"))
    assert "in Welsh" in prompt and "in Danish" not in prompt


def test_a_demo_with_no_label_is_refused_rather_than_shown_as_needing_no_tool():
    [predictor] = nlt.Selector(TOOLS, lm=scripted_lm([ANSWER])).predictors()
    with pytest.raises(nlt.InputError, match="'Pay me' has no label"):
        predictor(message="Hi", demos=[dspy.Example(message="Pay me", label="Refund")])


def test_a_demo_that_names_an_unknown_tool_is_refused():
    with pytest.raises(nlt.InputError, match="'Refunnd', which is no tool"):
        dspy.LabeledFewShot().compile(world.selector(), trainset=[dspy.Example(message="Hi", tools=["Refunnd"])])


class Desk(dspy.Module):
    def __init__(self):
        super().__init__()
        self.route = world.selector()

    def forward(self, question):
        return self.route(question)


def test_the_examples_of_a_module_whose_input_has_another_name_serve_as_demos():
    example = dspy.Example(question="Give me my dosh", note="by post", tools=["Refund"])
    tuned = dspy.LabeledFewShot().compile(Desk(), trainset=[example.with_inputs("question")])
    assert tuned(world.SLANG).tools == ["Refund"]
    unclear = dspy.LabeledFewShot().compile(Desk(), trainset=[example.with_inputs("question", "note")])
    with pytest.raises(nlt.InputError, match=r"question, note.*which is the `message`"):
        unclear(world.SLANG)


def test_infer_rules_sees_the_labels_and_leaves_the_callers_program_alone():
    selector, teacher = world.selector(), world.model("scripted/teacher")
    before = selector.predictors()[0].signature.instructions
    rows = [dspy.Example(**row).with_inputs("message") for row in world.rows(8)]
    optimizer = dspy.InferRules(num_candidates=1, metric=lab.metric, max_bootstrapped_demos=0, max_labeled_demos=0)
    with dspy.context(lm=teacher):
        tuned = optimizer.compile(selector, trainset=rows)
    assert "tools: ['Refund']" in everything_in(teacher.engine.requests[0])
    assert world.HINT in tuned.program.steps["select"].instructions
    assert selector.predictors()[0].signature.instructions == before


def test_callbacks_see_the_adapter_format_and_parse():
    seen = []

    class Watcher(BaseCallback):
        def on_adapter_format_start(self, call_id, instance, inputs):
            seen.append((type(instance).__name__, inputs["inputs"]["message"]))

        def on_adapter_parse_end(self, call_id, outputs, exception):
            seen.append(outputs)

    with dspy.context(callbacks=[Watcher()]):
        nlt.Selector(TOOLS, lm=scripted_lm([ANSWER]))("Where is it?")
    assert seen == [("Grid", "Where is it?"), {"use_order_status": "YES", "use_refund": "NO"}]


def test_a_stock_predict_works_with_a_style_as_its_adapter():
    selector = nlt.Selector(TOOLS)
    with dspy.context(adapter=Grid(selector.task), lm=scripted_lm([ANSWER])):
        said = dspy.Predict(selector.predictors()[0].signature)(message="Where is it?", history=[])
    assert (said.use_order_status, said.use_order_status.score) == ("YES", pytest.approx(0.9))
