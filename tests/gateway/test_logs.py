"""The logs that the gateway writes, and reading them back."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from support.command import nlt

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.gateway.chat_log import ChatLog, Handled
from nlt_dspy.gateway.line_log import LineLog, files_of
from nlt_dspy.tools.tool import Call

LOG = Path("chats.jsonl")
TOOLS = [{"name": f"tool_{n}", "description": "It does a thing. " * 10, "parameters": {}} for n in range(20)]


def opened(megabytes=100):
    return ChatLog(LOG, "--chat-log", megabytes)


def requests(who, rounds, window=None):
    """One conversation, as an agent sends it: all of it, or its last `window` turns, each time."""
    turns = [Turn("user", "Hello there, is anybody in? " * 4), Turn("assistant", "Yes")]
    for n in range(rounds):
        turns.append(Turn("user", f"{who} asks {n}: " + "words " * 100))
        call = Turn("assistant", "", (Call(f"tool_{n % 20}", {"n": n}),), (f"{who}{n}",))
        yield Handled(turns[-(window or 0) :], [call], TOOLS)
        turns += [call, Turn("tool", "result " * 100, (), call.ids, call.calls[0].name), Turn("assistant", "Done.")]


def labels():
    return sorted((row.message.split(":")[0], *row.tools) for row in lab.read_data(LOG) if row.tools)


def expected(people, rounds):
    return sorted((f"{who} asks {n}", f"tool_{n % 20}") for who in people for n in range(rounds))


def size_of(rounds, window):
    LOG.unlink(missing_ok=True)
    log = opened()
    for together in zip(requests("ana", rounds, window), requests("bo", rounds, window), strict=True):
        for handled in together:
            log.append(handled)
    return LOG.stat().st_size


@pytest.mark.parametrize("window", [None, 21])
def test_the_log_grows_with_what_was_said(window):
    small, large = size_of(10, window), size_of(100, window)
    assert large < 10.5 * small and large < 1.7 * 2 * 100 * 1300


def test_several_writers_restarts_and_rotation_lose_nothing():
    def write(who):
        for n, handled in enumerate(requests(who, 30)):
            if n % 10 == 0:
                log = opened(0.1)
            log.append(handled)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    assert len(files_of(LOG)) > 2 and labels() == expected("abc", 30)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files_of(LOG)} == {0o600}
    assert nlt("init", "desk", "--from", LOG).code == 0
    assert len(lab.read_data("desk/train.jsonl")) == len(lab.read_data(LOG))


@pytest.mark.filterwarnings("error:.*skipped")
def test_the_oldest_file_can_be_deleted():
    log = opened(0.02)
    for who in "abcd":
        for handled in requests(who, 8):
            log.append(handled)
    files_of(LOG)[0].unlink()
    assert set(expected("cd", 8)) <= set(labels()) < set(expected("abcd", 8))


@pytest.mark.parametrize("lose", [LOG.unlink, lambda: LOG.rename("moved"), lambda: LOG.write_text("")])
def test_a_file_that_another_program_rotates_starts_afresh(lose):
    log = opened()
    for n, handled in enumerate(requests("ana", 4)):
        log.append(handled)
        if n == 1:
            lose()
    assert labels() == expected(["ana"], 4)


def test_a_torn_line_and_lines_that_lost_their_start_are_named():
    for who in "ab":
        log = opened()
        for handled in requests(who, 3):
            log.append(handled)
    first, *rest = LOG.read_text().splitlines(keepends=True)
    LOG.write_text("".join([first[:300], "\n", *rest]))
    with pytest.warns(UserWarning, match="stops in the middle"), pytest.warns(UserWarning, match="line 2: skipped"):
        assert labels() == expected("b", 3)


@pytest.mark.parametrize(("change", "said"), [({"nlt_log": 2}, "Upgrade"), ({"turns": [7]}, "line 1: turns")])
def test_a_line_that_is_not_understood_is_refused(change, said):
    opened().append(next(requests("ana", 1)))
    LOG.write_text(json.dumps(json.loads(LOG.read_text()) | change))
    with pytest.raises(nlt_dspy.InputError, match=said):
        lab.read_data(LOG)


def test_a_schema_that_is_too_deep_does_not_spoil_the_log():
    deep = {"name": "deep", "parameters": json.loads('{"not":' * 80 + "{}" + "}" * 80)}
    opened().append(replace(next(requests("ana", 1)), tools=[*TOOLS, deep]))
    assert labels() == expected(["ana"], 1)


@pytest.mark.filterwarnings("ignore:.*teach nothing")
def test_each_row_knows_the_tools_that_were_sent_for_it():
    log, forced = opened(), {"type": "tool", "name": "tool_2"}
    sent, choices = [[0, 5], [0, 5, 1], [0, 5, 1, 2], None], [None, "auto", forced, None]
    for handled, places, choice in zip(requests("ana", 4), sent, choices, strict=True):
        log.append(replace(handled, sent=places, tool_choice=choice))
    offered = {row.tools[0]: row.offered for row in lab.read_data(LOG) if row.tools}
    assert {name: len(tools) for name, tools in offered.items()} == {"tool_0": 2, "tool_1": 3, "tool_3": len(TOOLS)}


def test_a_log_of_the_last_release_can_be_written_on():
    LOG.write_bytes((Path(__file__).parents[1] / "formats/2/chats.jsonl").read_bytes())
    before = labels()
    opened().append(next(requests("ana", 1)))
    assert before and labels() == sorted(before + expected(["ana"], 1))


def test_a_pipe_stays_open_between_lines_and_a_link_is_not_rotated():
    os.mkfifo("pipe")
    Path("link").symlink_to("target")
    logs = [LineLog(Path(name), "--log", 0.001) for name in ("pipe", "link")]
    for log in logs * 2:
        log.write(lambda: {"message": "a" * 1000})
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        assert reader.read(5000) == Path("target").read_bytes() and reader.read(1) is None  # Not b"", the end.
    assert Path("target").read_text().count("\n") == 2 and Path("link").is_symlink()
