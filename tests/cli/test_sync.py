import json
import sys
from pathlib import Path

import pytest
from support import world
from support.command import ROOT, at, nlt
from support.server import ChatServer, say_grid

from nlt_dspy.files import write_text
from nlt_dspy.program.opening import open_program

OLD = {
    "find_order": "where a parcel is",
    "refund": "getting money back",
    "fax": "sending a fax",
    "hours": "when we open",
}
NEW = {
    "track": "where a parcel is",
    "refund": "getting money or credit back",
    "hours": "when we open",
    "gift": "a card",
}
BY_HAND = """\
# The desk.
name: Desk  # As on the site.
max_tools: 2
tools:
  # Most of the traffic.
  - name: find_order
    description: "where a parcel is"
    min_recall: 0.9  # Promised.
  - name: fax
    description: |
      sending a fax
      # Not a comment
  # Ask finance first.
  - name: refund
    description: getting money back
  - hours
# The end.
"""


def catalog(tools, path="tools.json"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps([{"name": name, "description": text} for name, text in tools.items()]))
    return path


def sync(*arguments):
    ran = nlt("sync", "desk", *arguments, "--yes")
    assert ran.code == 0, ran.err
    return ran.out, open_program("desk").task


def files():
    return {path.name: path.read_bytes() for path in Path("desk").iterdir() if path.is_file()}


@pytest.fixture
def started():
    assert nlt("init", "desk", "--from", catalog(OLD)).code == 0


@pytest.mark.parametrize("path", ["tools.json", "second.json"])
def test_it_adds_changes_renames_and_retires(started, path):
    out, task = sync("--from", catalog(NEW, path))
    for line in ("added    gift", "renamed  find_order -> track", "changed  refund: description", "removed  fax"):
        assert line in out
    assert {tool.name: tool.description for tool in task.tools} == NEW
    assert (task.aliases, task.retired) == ({"find_order": "track"}, ("fax",))
    before = files()
    assert "No tool has changed" in sync("--from", path)[0] and files() == before


def test_a_change_can_be_undone_at_the_source(started):
    sync("--from", catalog(NEW))
    _, task = sync("--from", catalog(OLD))
    assert (set(task.names), task.aliases, task.retired) == (set(OLD), {"track": "find_order"}, ("gift",))


@pytest.mark.parametrize(("answer", "code"), [("y\n", 0), ("n\n", 1), ("", 1)])
def test_it_asks_before_it_writes(started, answer, code):
    before = files()
    assert nlt("sync", "desk", "--from", catalog(NEW), stdin=answer).code == code
    assert (files() == before) == bool(code)


def test_a_source_that_fails_is_empty_or_is_not_named_retires_nothing():
    other = catalog({"search": "the manual", "print": "on paper"}, "other/tools.json")
    nlt("init", "desk", "--from", catalog(OLD | {"search": "the shop"}), "--from", other)
    before, names = files(), open_program("desk").task.names
    assert nlt("sync", "desk", "--from", "tools.json", "--from", "missing.json", "--yes").code == 2
    assert sync("--from", "tools.json")[1].names == sync("--from", catalog({}, other))[1].names == names
    assert files() == before and str(Path.cwd()).encode() not in before["task.sources.json"]


def test_a_new_source_does_not_take_over_another_sources_tool(started):
    other = catalog({"refund": "paying a supplier back"}, "other.json")
    _, task = sync("--from", other, "--from", "tools.json")
    assert task.names == [*OLD, "other__refund"] and task.by_name["refund"].description == OLD["refund"]
    assert sync("--from", other)[1].names == task.names


def test_a_new_spelling_is_a_rename(started):
    _, task = sync("--from", catalog({name.replace("find_order", "findOrder"): text for name, text in OLD.items()}))
    assert task.aliases == {"find_order": "findOrder"}


def test_an_old_log_brings_back_no_name_and_retires_nothing(started):
    sync("--from", catalog(NEW))
    Path("rows.csv").write_text("message,tools\na,find_order\nb,fax\nc,coupon\n")
    assert sync("--from", "rows.csv")[1].names == [*NEW, "coupon"]


def test_the_users_description_stays_even_through_a_rename(started):
    path = Path("desk/task.yaml")
    path.write_text(path.read_text().replace("where a parcel is", "my own words"))
    assert sync("--from", catalog(NEW))[1].by_name["track"].description == "my own words"


def test_comments_and_settings_stay_and_a_tool_with_no_record_is_retired_only_by_name():
    Path("desk").mkdir()
    Path("desk/task.yaml").write_text(BY_HAND)
    out, task = sync("--from", catalog(NEW))
    assert "fax" in task.names and "source is not known: fax" in out
    _, task = sync("--from", "tools.json", "--retire", "fax")
    assert (task.retired, task.max_tools, task.by_name["track"].min_recall) == (("fax",), 2, 0.9)
    text = Path("desk/task.yaml").read_text()
    assert all(line in text for line in BY_HAND.splitlines() if "#" in line and "Not a" not in line)
    assert "  # Ask finance first.\n  - name: refund" in text and "Not a comment" not in text


@pytest.mark.parametrize(
    "written",
    [
        {"task.yaml": "name: Desk\r\nTools:\r\n" + "".join(f"  {name}: {text}\r\n" for name, text in OLD.items())},
        {"task.json": json.dumps({"name": "Desk", "tools": OLD})},
        {"task.yaml": "name: Desk\ntools: own.yaml\n", "own.yaml": json.dumps({"tools": OLD})},
        {
            "task.yaml": "name: Desk\ntools: own.json\n",
            "own.json": json.dumps(
                [{"type": "function", "function": {"name": name, "description": text}} for name, text in OLD.items()]
            ),
        },
    ],
)
def test_every_form_of_task_is_edited(written):
    Path("desk").mkdir()
    for name, text in written.items():
        Path("desk", name).write_bytes(text.encode())
    sync("--from", catalog(OLD))
    _, task = sync("--from", catalog(NEW))
    assert {tool.name: tool.description for tool in task.tools} == NEW
    assert (task.aliases, task.retired) == ({"find_order": "track"}, ("fax",))


@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_kill_between_its_writes_loses_nothing(writes, monkeypatch):
    def write(path, text, done=[]):  # noqa: B006
        if len(done) == writes:
            raise SystemExit(9)
        done.append(write_text(path, text))

    catalog(OLD, "desk/own.json")
    Path("desk/task.yaml").write_text("name: Desk\nretired: [gift]\ntools: own.json\n")
    sync("--from", catalog(OLD))
    with monkeypatch.context() as patch:
        patch.setattr("nlt_dspy.cli.sync.write_text", write)
        assert nlt("sync", "desk", "--from", catalog(NEW), "--yes").code == 9
    for task in (open_program("desk").task, sync("--from", "tools.json")[1]):
        assert (set(task.names), task.retired) == (set(NEW), ("fax",))


def test_a_json_file_with_comments_is_not_rewritten():
    Path("desk").mkdir()
    Path("desk/task.json").write_text('{"name": "Desk", // Ours.\n"tools": ["hours"]}')
    before, ran = files(), nlt("sync", "desk", "--from", catalog(NEW), "--yes")
    assert "comments" in ran.err and files() == before


def test_the_user_can_name_a_rename_or_deny_one(started):
    _, task = sync("--from", catalog(NEW), "--rename", "fax=gift", "--retire", "find_order")
    assert (task.aliases, task.retired) == ({"fax": "gift"}, ("find_order",))


@pytest.mark.parametrize("flags", [["--rename", "hours=gift"], ["--retire", "fax"]])
def test_orders_that_contradict_each_other_are_refused(started, flags):
    ran = nlt("sync", "desk", "--from", catalog(NEW), "--rename", "fax=gift", *flags, "--yes")
    assert ran.code == 2 and "each tool once" in ran.err


def test_a_compiled_program_is_not_edited(started):
    Path("desk.json").write_text(open_program("desk").to_text())
    assert "this is a compiled program" in nlt("sync", "desk.json", "--from", catalog(NEW), "--yes").err


def test_compiling_again_keeps_what_was_learned_under_the_old_name():
    def reply(body):
        *earlier, message = (str(turn["content"]) for turn in body["messages"])
        if "Repay" not in str(body):
            return world.served(body)
        chances = world.chances("\n".join(earlier), message)
        return say_grid({name.replace("Refund", "Repay"): chance for name, chance in chances.items()})

    world.task_folder()
    with ChatServer(reply) as server:
        assert nlt("compile", "desk", "--optimizer", "describe", *at(server), "--no-track").code == 0
        learned = open_program("desk.json").descriptions["Refund"]
        sync("--from", catalog({name.replace("Refund", "Repay"): text for name, text in world.TOOLS.items()}))
        ran = nlt("compile", "desk", "--optimizer", "none", *at(server), "--no-track", "--json")
    assert open_program("desk.json").descriptions["Repay"] == learned and ran.json["per_tool"]["Repay"]["recall"] == 1


@pytest.mark.slow
def test_a_server_that_is_switched_off_keeps_its_tools_and_no_secret_is_recorded():
    server = {
        "command": sys.executable,
        "args": [str(ROOT / "tests/support/paged_server.py")],
        "env": {"KEY": "s3cr3t"},
    }
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"one": server, "two": server}}))
    assert nlt("init", "desk", "--from", "mcp.json").code == 0
    names = open_program("desk").task.names
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"one": server | {"disabled": True}, "two": server}}))
    out, task = sync("--from", "mcp.json")
    assert (task.names, task.retired) == (names, ()) and "Kept, since one " in out
    assert not any(b"s3cr3t" in text or str(ROOT).encode() in text for text in files().values())


def openapi(tools, path):
    paths = {f"/{name}": {"post": {"operationId": name, "summary": text}} for name, text in tools.items()}
    Path(path).write_text(json.dumps({"openapi": "3.1.0", "info": {"title": "Desk", "version": "1"}, "paths": paths}))
    return path


@pytest.mark.parametrize(
    ("write", "source"), [(openapi, "new.json"), (openapi, "desk/own.json"), (catalog, "desk/own.json")]
)
def test_a_file_that_sync_may_not_edit_gives_its_tools_to_the_task(write, source):
    Path("desk").mkdir()
    Path("desk/task.yaml").write_text("# The desk.\nname: Desk\ntools: own.json\n")
    assert "No tool has changed" in sync("--from", write(OLD, "desk/own.json"))[0]
    Path("desk.json").write_text(open_program("desk").to_text())
    write(NEW, source)
    own = files()["own.json"]
    _, task = sync("--from", source)
    assert {tool.name: tool.description for tool in task.tools} == NEW
    assert (task.aliases, task.retired) == ({"find_order": "track"}, ("fax",))
    assert files()["own.json"] == own and files()["task.yaml"].startswith(b"# The desk.")
    assert "No tool has changed" in sync("--from", source)[0]
