"""What holds when the caller sets nothing: waits, memory, prices and requirements."""

import dspy
import pytest
from dspy import lm15
from dspy.clients.base_lm import GLOBAL_HISTORY
from packaging.requirements import Requirement
from support import world
from support.command import at, nlt
from support.scripted import STATUS, TOOLS, grid_for
from support.server import HANG, ChatServer

import nlt_dspy
from nlt_dspy.lab.compiling.estimate import Estimate, estimate_compile
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.data.labels import rows_of
from nlt_dspy.lab.optimizers.recipe import Recipe
from nlt_dspy.lab.spending import budget
from nlt_dspy.lab.spending.meter import Meter
from nlt_dspy.lab.tracking import registry
from nlt_dspy.lm import faults
from nlt_dspy.lm.health import Backlog
from nlt_dspy.lm.history import KEPT_CALLS


@pytest.mark.parametrize(
    ("options", "waits"),
    [({}, [120, 40, 13, 4]), ({"timeout": faults.TIMEOUT_SECONDS}, [120, 40, 13, 4]), ({"timeout": 300}, [300] * 4)],
)
def test_a_hung_server_gets_every_retry_within_three_minutes(options, waits, monkeypatch):
    waited = []

    async def time_out(_, sending, seconds):
        waited.append(round(seconds))
        sending.close()
        raise TimeoutError

    monkeypatch.setattr(Backlog, "wait_for", time_out)
    monkeypatch.setattr(faults, "retry_after", lambda _: 0)
    with ChatServer([HANG]) as server, pytest.raises(nlt_dspy.ModelError, match="tried 4 times"):
        nlt_dspy.Selector(TOOLS, lm=server.lm(**options))("Hi")
    assert waited == waits


def test_only_the_last_calls_are_kept_and_those_of_others_stay(capsys):
    with ChatServer([grid_for(STATUS)]) as server:
        lm = server.lm()
        lm("A call of the user's own")
        selector, before = nlt_dspy.Selector(TOOLS, lm=lm), (len(GLOBAL_HISTORY), len(dspy.settings.trace))
        for number in range(KEPT_CALLS + 5):
            selector(f"Where is order {number}?")
    assert [len(own.history) for own in (selector, selector.choice, lm)] == [KEPT_CALLS, KEPT_CALLS, KEPT_CALLS + 1]
    assert len(GLOBAL_HISTORY) - before[0] <= KEPT_CALLS >= len(dspy.settings.trace) - before[1]
    dspy.inspect_history()
    assert f"order {number}?" in capsys.readouterr().out


@pytest.mark.parametrize("settings", [{"trace": []}, {"max_history_size": 100}])
def test_an_optimizers_trace_and_a_chosen_history_stay_whole(settings):
    selector = world.selector()
    with dspy.context(**settings):
        for _ in range(KEPT_CALLS + 5):
            selector("a parcel")
    assert len(settings.get("trace", selector.history)) == KEPT_CALLS + 5


def test_the_highest_reasoning_effort_reaches_the_server():
    with ChatServer(world.served) as server:
        assert nlt("select", world.task_folder(), "a parcel", *at(server), "--reasoning-effort", "max").code == 0
    assert server.requests[0]["reasoning_effort"] == "max"


def test_a_hugging_face_name_without_local_gets_the_fix():
    with ChatServer(world.served) as server:
        ran = nlt("select", world.task_folder(), "a parcel", *at(server, "HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert ran.code == 2
    assert "local/HuggingFaceTB/SmolLM2-135M-Instruct" in ran.err


def test_cached_tokens_have_their_own_prices(monkeypatch):
    class Caching:
        def complete(self, request):
            usage = lm15.Usage(1000, 10, cache_read_tokens=800, cache_write_tokens=100)
            return lm15.Response(None, request.model, lm15.Message.assistant("Hi"), "stop", usage)

    prices = {"input_cost_per_token": 10, "output_cost_per_token": 50}
    prices |= {"cache_read_input_token_cost": 1, "cache_creation_input_token_cost": 12}
    monkeypatch.setattr(budget, "listed_info", lambda *_: prices)
    meter = Meter()
    meter.wrap(dspy.LM("some/model", engine=Caching()))("Hello")
    assert meter.spent.cost == pytest.approx(100 * 10 + 800 * 1 + 100 * 12 + 10 * 50)


def test_no_price_is_shown_as_zero_unless_it_is(monkeypatch):
    monkeypatch.setattr(budget, "listed_info", lambda *_: {"input_cost_per_token": 0, "output_cost_per_token": 0})
    assert budget.price_of(dspy.LM("openai/by-the-hour")) is None
    assert budget.price_of(dspy.LM("ollama/llama3")) == budget.Price()
    assert "under $0.01" in str(Estimate(1, 1, 0.001))


def test_answers_are_estimated_at_the_price_of_their_own_model():
    def cost(writer):
        recipe, lm = Recipe.parse({"steps": "select,respond"}, "test"), dspy.LM("openai/gpt-4o-mini")
        inputs = Inputs(world.selector().program, lm, rows_of(world.rows()), [], recipe, writer=dspy.LM(writer))
        return estimate_compile(inputs).cost

    assert cost("openai/gpt-4o") > cost("openai/gpt-4o-mini")
    assert cost("openai/unlisted") is None


@pytest.mark.parametrize(
    ("model", "converted", "extra"),
    [
        ("none", False, set()),
        ("openai/gpt-4o", False, set()),
        ("mistral/mistral-small", False, {"litellm"}),
        ("local/some/model", False, {"torch"}),
        ("none", True, {"torch", "onnx"}),
    ],
)
def test_a_registered_model_requires_what_its_provider_and_embedder_need(model, converted, extra, monkeypatch):
    monkeypatch.setattr(registry, "needs_converting", lambda _: converted)
    required = registry._requirements(nlt_dspy.Selector(TOOLS, model=model).program)
    names = {Requirement(line).name for line in required}
    assert names & {"litellm", "torch", "onnx", "onnxruntime"} == {"onnxruntime", *extra}
