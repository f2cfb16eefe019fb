"""Everything that the first release offered still exists. Additions are allowed; a removal or a change fails."""

import inspect
import json
import os
import subprocess
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import httpx
import pytest
import typer
from formats import replay
from support.command import NLT, at
from support.scripted import grid_text
from support.server import ChatServer

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.cli.main import app

PINNED = Path(__file__).parent / "formats" / "1" / "pinned"
RELEASED = json.loads((PINNED.parent / "released.json").read_text("utf-8"))
ROWS = [{"message": f"Where is parcel {number}?", "tools": ["Order status"]} for number in range(10)]
ROWS += [{"message": f"It rained on day {number}.", "tools": []} for number in range(10)]


def parameters_of(name):
    """Those that can be given by position, in order, and all of them by name."""
    function = attrgetter(name)(nlt_dspy)
    parameters = inspect.signature(function).parameters.values()
    named = [item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
    defaults = {item.name: "required" if item.default is item.empty else repr(item.default) for item in named}
    return [item.name for item in named if item.kind is item.POSITIONAL_OR_KEYWORD], defaults


def options_of(verb):
    """The same for a command: its arguments in order, and each argument and flag by name."""
    command, order, forms = typer.main.get_command(app), [], {}
    for word in verb.split()[1:]:
        command = command.commands[word]
    for item in command.params:
        names = [*item.opts, *item.secondary_opts]
        if not names[0].startswith("-"):
            order.append(names[0])
        kind = "switch" if getattr(item, "is_flag", False) else "many" if item.multiple or item.nargs != 1 else "one"
        forms |= dict.fromkeys(names, f"{kind}, {'required' if item.required else item.default}")
    return order, forms


def results():
    """One of each object that the package gives back."""
    selector = nlt_dspy.load(PINNED / "agent.json", replay.model())
    agent = nlt_dspy.Agent(selector, replay.FUNCTIONS)
    answer, run = agent("Where is my parcel?"), lab.evaluate(selector, ROWS, track=False, progress=False)
    Path("rows.jsonl").write_text(json.dumps(ROWS[0]))
    return {
        "selector": selector,
        "tool": selector.tools[0],
        "agent": agent,
        "answer": answer,
        "answer.calls[0]": answer.calls[0],
        "selection": answer.selection,
        "usage": answer.usage,
        "response": nlt_dspy.Responder(replay.model())("Hello"),
        "run": run,
        "run.outcomes[0]": run.outcomes[0],
        "run.metrics": run.metrics,
        "run.per_tool[name]": run.per_tool["Order status"],
        "row": lab.read_data("rows.jsonl")[0],
    }


def holds(now, then):
    """Whether `now` has all that `then` has, at any depth."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def assert_old_calls_fit(now, then):
    (order, forms), (old_order, old_forms) = now, then
    assert order[: len(old_order)] == old_order
    for name, old in old_forms.items():
        # What was required may gain a default, and a flag that took one value may take several.
        form = forms[name].replace("many,", "one,") if old.startswith("one,") else forms[name]
        assert form.startswith(old.removesuffix("required")) if "required" in old else form == old, name
    assert not [name for name, form in forms.items() if name not in old_forms and form.endswith("required")]


@pytest.mark.parametrize("package", RELEASED["names"])
def test_released_names_are_exported(package):
    module = import_module(package)
    assert [
        name for name in RELEASED["names"][package] if name not in module.__all__ or not hasattr(module, name)
    ] == []


@pytest.mark.parametrize("name", RELEASED["bases"])
def test_released_classes_keep_their_bases(name):
    assert RELEASED["bases"][name] in [base.__name__ for base in getattr(nlt_dspy, name).__mro__]


def test_every_released_error_but_the_warning_is_an_nlt_error():
    errors = [name for name in RELEASED["names"]["nlt_dspy"] if name.endswith("Error")]
    assert all(issubclass(getattr(nlt_dspy, name), nlt_dspy.NltError) for name in errors)


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_released_functions_keep_their_arguments_order_and_defaults(name):
    assert_old_calls_fit(parameters_of(name), RELEASED["functions"][name])


@pytest.mark.parametrize("verb", RELEASED["commands"])
def test_released_commands_keep_their_arguments_flags_and_defaults(verb):
    assert_old_calls_fit(options_of(verb), RELEASED["commands"][verb])


def test_results_keep_their_attributes():
    for name, result in results().items():
        has = dict.__contains__ if isinstance(result, dict) else hasattr
        assert [key for key in RELEASED["attributes"][name] if not has(result, key)] == [], name


def test_compile_takes_its_released_settings():
    caps = {"max_calls": 1000, "max_tokens": 10**6, "max_cost": None, "max_time": 600}
    settings = {"optimizer": "none", "steps": "select", "seed": 1, "demos": 2, "threads": 1, "keep_style": True}
    selector = nlt_dspy.Selector(list(replay.WORDS), lm=replay.model(), name="Shop", screen="off")
    compiled = lab.compile(selector, ROWS, track=False, progress=False, **settings, **caps)
    assert "Order status" in compiled("Where is my parcel?").tools


@pytest.mark.parametrize("task", RELEASED["tasks"], ids=lambda task: task["name"])
def test_a_task_file_keeps_its_keys_and_their_values(task):
    Path("task.yaml").write_text(json.dumps(task))
    nlt_dspy.load("task.yaml", replay.model()).save("saved.json")
    saved = json.loads(Path("saved.json").read_text("utf-8"))["task"]
    assert holds(saved, task), saved


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    task = {"name": "Desk", "screen": "off", "style": {"thinking": "brief", "reasons": True}, "tools": ["Parcel"]}
    (folder / "task.yaml").write_text(json.dumps(task))
    (folder / "tools.py").write_text("def parcel():\n    return 'On Thursday'\n")
    reply = "Thinking: It is about a parcel.\n" + grid_text({"Parcel": True}).replace("YES", "YES (it asks)")
    with ChatServer([reply]) as server:
        command = [NLT, "serve", folder, "--port", "0", "--tools", folder / "tools.py", *at(server)]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | {"NLT_TOKEN": "t"}
        ) as process:
            try:
                url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
                with httpx.Client(base_url=url, headers={"x-nlt-token": "t"}, timeout=60, trust_env=False) as running:
                    yield running
            finally:
                process.kill()


def test_released_routes_keep_their_replies(client):
    body = {"message": "Where is it?", "history": [{"role": "user", "content": "Hi"}]}
    selection = {"message": "Where is it?", "tools": ["Parcel"], "scores": {"Parcel": 1.0}, "source": "lm"}
    selection |= {"thinking": "It is about a parcel.", "reasons": {"Parcel": "it asks"}}
    selected, answer = (client.post(route, json=body).json() for route in ("/select", "/ask"))
    assert holds(selected, selection), selected
    calls = [{"name": "Parcel", "arguments": {}, "status": "ok", "result": "On Thursday"}]
    assert holds(answer, {"calls": calls, "selection": selection}) and answer["text"], answer
    refused = client.post("/select", json={"message": ""})
    assert (refused.status_code, type(refused.json()["detail"])) == (422, str)
    assert client.get("/health").json()["status"] == "ok"
    assert client.get("/docs").status_code == 200
    assert {"/select", "/ask", "/health", "/metrics"} <= client.get("/openapi.json").json()["paths"].keys()
    metrics = client.get("/metrics").text
    assert [name for name in RELEASED["metrics"] if f"\n{name}" not in metrics] == []
