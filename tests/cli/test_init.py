import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import NLT, ROOT, SHOP, nlt

from nlt_dspy.lab.data.columns import Columns
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.data.starting import read_sources
from nlt_dspy.program.opening import open_program


def test_a_sample_is_copied_whole():
    ran = nlt("init", "my shop", "--sample", "Shop")
    assert ran.code == 0 and "nlt compile 'my shop'" in ran.out
    for name in ("task.yaml", "train.jsonl", "test.jsonl", "tools.py"):
        assert Path("my shop", name).read_bytes() == (SHOP / name).read_bytes()


def test_answers_become_a_task_even_where_yaml_would_misread_them():
    assert nlt("init", "desk", stdin="\nshoes: all kinds\nNo\nrefusing\n007\n1e3\n\n").code == 0
    task = open_program("desk").task
    assert (task.name, task.context) == ("desk", "shoes: all kinds")
    assert [(tool.name, tool.description) for tool in task.tools] == [("No", "refusing"), ("007", "1e3")]
    assert Path("desk/train.csv").read_text() == "message,tools\n"


def test_tools_from_json_keep_their_whole_schema():
    step = {"type": "number", "multipleOf": 1e-07, "maximum": 1e22, "default": None, "description": ".5"}
    schema = {"type": "object", "properties": {"step": step}, "required": ["step"]}
    Path("tools.json").write_text(json.dumps([{"type": "function", "function": {"name": "on", "parameters": schema}}]))
    assert nlt("init", "desk", "--from", "tools.json").code == 0
    assert [(tool.name, tool.parameters) for tool in open_program("desk").task.tools] == [("on", schema)]


def test_tools_come_from_python_functions():
    assert nlt("init", "desk", "--from", SHOP / "tools.py").code == 0
    tool = open_program("desk").task.by_name["cancel_order"]
    assert (tool.description, tool.required) == ("Stop an order.", ["order_id"])


@pytest.mark.slow
def test_tools_come_from_an_mcp_server():
    command = shlex.join([sys.executable, str(ROOT / "tests" / "support" / "paged_server.py")])
    subprocess.run([NLT, "init", "desk", "--from", command], check=True)
    assert open_program("desk").task.names == [f"times_{n}" for n in range(5)]


@pytest.mark.parametrize("name", ["task.yaml", "tools.py"])
def test_nothing_is_overwritten(name):
    Path(name).write_text("mine")
    ran = nlt("init", ".", "--sample", "shop")
    assert ran.code == 2 and f"{name} already exists" in ran.err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--sample", "shp"], "Did you mean 'shop'?"),
        (["--sample", "shop", "--from", "twice.json"], "not both"),
        (["--from", "missing.json"], "missing.json: No such file"),
        (["--from", "twice.json"], "'Refund' appears twice"),
        ([], "no answers"),
    ],
)
def test_bad_input_writes_nothing(arguments, said):
    Path("twice.json").write_text('{"Refund": "money back", "Refund": "returns"}')
    ran = nlt("init", "desk", *arguments)
    assert ran.code == 2 and said in ran.err and not Path("desk").exists()


def write_json(name, value):
    Path(name).write_text(json.dumps(value))


def write_log(name, *called):
    calls = [{"id": tool, "type": "function", "function": {"name": tool, "arguments": "{}"}} for tool in called]
    write_json(name, {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}]})


def test_an_openapi_file_is_not_taken_for_rows():
    tags = [{"name": "a", "text": "first"}, {"name": "b", "text": "second"}]
    write_json("api.json", {"openapi": "3.1.0", "tags": tags, "paths": {"/a": {"get": {"operationId": "look"}}}})
    assert nlt("init", "desk", "--from", "api.json").code == 0
    assert [(tool.name, tool.read_only) for tool in open_program("desk").task.tools] == [("look", True)]


def test_clashing_names_get_their_source_in_front_and_equal_tools_are_kept_once():
    write_json("mail.json", {"search": "in mail", "help": "a person"})
    write_json("files.json", {"search": "in files", "help": "a person"})
    catalogs = read_sources(["mail.json", "files.json"], Columns()).catalogs
    found = {source: [tool.name for tool in tools] for source, tools in catalogs.items()}
    assert found == {"mail.json": ["mail__search", "help"], "files.json": ["files__search"]}
    write_log("chats.jsonl", "search")
    ran = nlt("init", "desk", "--from", "mail.json", "files.json", "chats.jsonl")
    assert ran.code == 2 and "could mean mail__search or files__search" in ran.err


def test_rows_beside_a_catalog_keep_its_definitions_and_join_in_one_file():
    write_json("tools.json", [{"name": "order_status", "description": "where it is"}, {"name": "Hours, address"}])
    write_log("chats.jsonl", "mcp__shop__order_status", "refund")
    Path("rows.csv").write_text('message,tools\nWhere?,Order Status\nOpen?,"Hours, address"\nNice day,other\n')
    ran = nlt("init", "desk", "--from", "chats.jsonl", "--from", "tools.json", "rows.csv", "--none-label", "other")
    assert ran.code == 0 and "no catalog has them: refund." in ran.err
    task = open_program("desk").task
    assert task.names == ["order_status", "Hours, address", "refund"] and task.tools[0].description == "where it is"
    labels = [row.tools for row in rows_for(task, "desk/train.jsonl")]
    assert labels == [("order_status", "refund"), ("order_status",), ("Hours, address",), ()]


@pytest.mark.parametrize("name", ["tickets.csv", "tickets.json"])
def test_tickets_need_no_flag_for_their_columns(name):
    Path("tickets.csv").write_text("Ticket ID,Customer message,Category\n1,No toner,Printing\n2,No wifi,Network\n")
    write_json("tickets.json", list(csv.DictReader(Path("tickets.csv").read_text().splitlines())))
    assert "messages in 'Customer message', labels in 'Category'" in nlt("init", "desk", "--from", name).err
    assert open_program("desk").task.names == ["Printing", "Network"]


def test_a_command_without_quotes_is_not_run_in_pieces():
    Path("server.py").write_text("open('ran', 'w')")
    ran = nlt("init", "desk", "--from", "python", "server.py")
    assert ran.code == 2 and "quotes" in ran.err and not Path("ran").exists()


@pytest.mark.slow
def test_tools_come_from_an_mcp_servers_file_without_its_secrets():
    server = {
        "command": sys.executable,
        "args": [str(ROOT / "tests/support/paged_server.py")],
        "env": {"KEY": "s3cr3t"},
    }
    Path("mcp.json").write_text("// Mine\n" + json.dumps({"mcpServers": {"maths": server}}))
    write_json("local.json", {"times_0": "another"})
    ran = nlt("init", "desk", "--from", "mcp.json", "local.json")
    assert ran.code == 0, ran.err
    others = [f"times_{n}" for n in range(1, 5)]
    assert open_program("desk").task.names == ["maths__times_0", *others, "local__times_0"]
    assert "s3cr3t" not in Path("desk/task.yaml").read_text() + ran.out + ran.err
