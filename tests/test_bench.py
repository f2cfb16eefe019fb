"""The benchmarks' commands. Their figures come from real runs, so these hold only the mechanics."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support.command import ROOT
from support.scripted import asked, scripted_lm

import nlt_dspy as nlt
from experiments.bench import data, held_back, optimizers
from experiments.bench.__main__ import COMMANDS, main, parse

DOCUMENTED = re.findall(r"python -m experiments\.bench ([a-z_]+\b[^`\n]*)", (ROOT / "docs/benchmarks.md").read_text())


def write_logs(path, groups):
    call = {"id": "1", "type": "function", "function": {"name": "book", "arguments": "{}"}}
    with path.open("w") as file:
        for number, group in enumerate(groups):
            asked = {"role": "user", "content": f"{group} {number}"}
            print(
                json.dumps({"group": group, "messages": [asked, {"role": "assistant", "tool_calls": [call]}]}),
                file=file,
            )


@pytest.mark.parametrize("command", DOCUMENTED)
def test_a_documented_command_parses(command):
    arguments = shlex.split(command, comments=True)
    assert parse(arguments).run.__module__ == f"experiments.bench.{arguments[0]}"


def test_each_command_is_documented():
    assert {command.split()[0] for command in DOCUMENTED} == set(COMMANDS)


def test_a_missing_set_is_named():
    with pytest.raises(SystemExit, match=r"ontology\.json is missing"):
        main(["accuracy", ".", "--only", "nlupp-100"])


def test_development_logs_share_no_group_with_the_training_logs():
    write_logs(Path("train.jsonl"), "abcdeabcde")
    benchmark = data.chat_logs(Path(), "dev")
    assert sorted(row.message for row in benchmark.test) == ["a 0", "a 5", "e 4", "e 9"]
    assert {log["group"] for log in benchmark.train} == set("bcd")


def test_a_drawn_trip_desk_reads_as_chat_logs():
    slot = {"name": "city", "description": "A city", "is_categorical": False, "possible_values": []}
    intent = {"name": "GetWeather", "description": "The forecast", "required_slots": ["city"], "optional_slots": {}}
    Path("schema.json").write_text(json.dumps([{"service_name": "Weather_1", "slots": [slot], "intents": [intent]}]))
    frame = {"service_call": {"method": "GetWeather", "parameters": {"city": "Oslo"}}, "service_results": [{}]}
    dialogues = [
        {
            "dialogue_id": str(number),
            "services": ["Weather_1"],
            "turns": [
                {"speaker": "USER", "utterance": f"Rain in Oslo in {number} days?", "frames": [{}]},
                {"speaker": "SYSTEM", "utterance": "No.", "frames": [frame]},
            ],
        }
        for number in range(260)
    ]
    Path("dialogues_001.json").write_text(json.dumps(dialogues))
    main(["sample", "trip-desk", ".", "data"])
    benchmark = data.chat_logs(Path("data/trip-desk"), "test")
    assert [tool.name for tool in nlt.read_tools(benchmark.task["tools"])] == ["GetWeather"]
    assert len(benchmark.train) == 150
    assert [list(row.tools) for row in benchmark.test] == [["GetWeather"]] * 60


def test_each_optimizer_is_paired_on_test_rows_that_the_teacher_never_sees(monkeypatch, capsys):
    def student(request):
        needed = next(name for name in optimizers.INTENTS if name in asked(request))
        return f"Tools: {needed if 'Now clear' in request.system else optimizers.INTENTS[0]}"

    models = {"student": scripted_lm(student), "teacher": scripted_lm(lambda _: "```\nNow clear\n```")}
    monkeypatch.setattr(optimizers, "open_lm", lambda name, address: models[name])
    Path("banking77").mkdir()
    for part, count in {"train": 12, "test": 2}.items():
        lines = [f"{part} {number} {name},{name}\n" for name in optimizers.INTENTS for number in range(count)]
        Path(f"banking77/{part}.csv").write_text("text,category\n" + "".join(lines))
    main(["optimizers", ".", "--model", "student", "--teacher", "teacher"])
    printed = capsys.readouterr().out
    assert "| `labeled` | untuned | 0.200 (" in printed
    assert "| `gepa` | gepa | 1.000 (1.00-1.00) | +0.800 (" in printed
    assert not any('"test ' in asked(request) for request in models["teacher"].engine.requests)


def test_searches_are_counted_for_each_text(monkeypatch, capsys):
    def model(request):
        name = "find_tools" if "fork_repository" in request.tools[-1].description else "get_me"
        return "I cannot." if "gist" in asked(request) else f'<tool_call>\n{{"name": "{name}", "argu'

    monkeypatch.setattr(held_back, "open_lm", lambda name, address: scripted_lm(model))
    tools = [{"name": name, "description": "", "inputSchema": {}} for name in [*held_back.LISTED, "fork_repository"]]
    Path("github-mcp").mkdir()
    Path("github-mcp/tools.json").write_text(json.dumps({"tools": tools}))
    main(["held_back", ".", "--model", "model"])
    before, after = capsys.readouterr().out.splitlines()[-2:]
    assert before.endswith("| 0 of 20 (0-16%) | 19 | 1 |")
    assert after.endswith("| 19 of 20 (76-99%) | 0 | 1 |")
