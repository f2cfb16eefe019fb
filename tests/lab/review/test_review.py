"""The order of the rows, the server's guards, and the page in a real browser."""

import json
import re
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from support.command import NLT, SHOP, nlt

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.lab.data.corrections import Corrections, append_line, line_for
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.measuring.outcome import suspects
from nlt_dspy.lab.review.ordering import ReviewRow, odds_of_mistake, ranked_rows, review_order
from nlt_dspy.lab.review.server import ReviewSession, review_app
from nlt_dspy.program.opening import open_program
from nlt_dspy.program.row import Row
from nlt_dspy.screen.screen import screen_of

FILE = Path("corrections.jsonl")
MARKUP = '<img src=x onerror="document.title=1"></script><b>{{ 7*7 }}</b>'
WRONG = {"message": "Please cancel my order 5521, I don't want it any more", "tools": ["Discounts"]}
# Chromium would otherwise call its maker's hosts.
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


def saved(file=FILE):
    return [(line["message"], line["tools"]) for line in map(json.loads, file.read_text("utf-8").splitlines())]


def shop_rows():
    return [json.loads(line) for line in (SHOP / "train.jsonl").read_text("utf-8").splitlines()][::3]


def test_a_contradicted_label_comes_before_a_doubtful_row_and_that_before_a_clear_one():
    scores = np.array([[0.99, 0.01], [0.99, 0.99], [0.01, 0.01], [0.99, 0.5]])
    clear, missing, stray, doubtful = odds_of_mistake(scores, np.array([[True, False]] * 4))
    assert min(missing, stray) > doubtful > clear


def test_a_label_is_likely_wrong_only_where_the_screen_is_sure_of_another_tool_instead():
    task = nlt_dspy.Selector(["a", "b"], lm="none").task
    cases = {
        "unusual words": (["a"], [0.001, 0.001], "doubtful"),
        "a second tool": (["a"], [0.9, 0.99], "doubtful"),
        "a weak rival": (["a"], [0.01, 0.6], "doubtful"),
        "swapped": (["a"], [0.01, 0.99], "wrong"),
        "left out": ([], [0.99, 0.01], "wrong"),
    } | {f"plain {number}": (["a"], [0.99, 0.01], "fine") for number in range(20)}
    ranked = ranked_rows(task, [(Row(message=text, tools=case[0]), np.array(case[1])) for text, case in cases.items()])
    assert {shown.row.message: shown.reason for shown in ranked} == {text: case[2] for text, case in cases.items()}
    assert [shown.reason for shown in ranked[:3]] == ["wrong", "wrong", "doubtful"]


@pytest.mark.model
def test_a_confirmed_row_is_not_called_mislabelled_again():
    selector = nlt_dspy.Selector(open_program(SHOP), lm="none")
    Path("rows.jsonl").write_text(json.dumps(WRONG))

    def suspected():
        return len(suspects(lab.evaluate(selector, "rows.jsonl", track=False, progress=False).outcomes))

    assert suspected() == 1
    append_line(FILE, line_for(Row(**WRONG), WRONG["tools"]))
    assert suspected() == 0


@pytest.mark.model
@pytest.mark.parametrize(
    ("data", "flags"), [("week.jsonl", "--data=shop/train.jsonl --data=week.jsonl"), ("shop/test.jsonl", "")]
)
def test_new_rows_add_to_the_old_and_test_rows_stay_out(data, flags, monkeypatch):
    Path("shop").mkdir()
    shutil.copy(SHOP / "task.yaml", "shop")
    Path("shop/train.jsonl").write_text("\n".join(map(json.dumps, shop_rows()[::3])))
    Path(data).write_text(json.dumps(WRONG))
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    assert f"Next: nlt compile shop {flags}".strip() == nlt("review", "shop", "--data", data).out.splitlines()[-1]


@pytest.mark.model
def test_a_wrong_label_comes_first_and_once_also_for_a_program_that_learned_it():
    task, data = open_program(SHOP).task, [*shop_rows(), WRONG, WRONG]
    selector = nlt_dspy.Selector(open_program(SHOP), lm="none")
    program = lab.compile(selector, data, optimizer="none", track=False, progress=False).program
    rows = rows_for(task, data)
    alone, given = (review_order(task, rows, Corrections(), own).candidates for own in (None, program))
    assert given[0].row.message == WRONG["message"]
    assert given[0].suggested == ["Cancel order"]
    assert [candidate.row.message for candidate in given].count(WRONG["message"]) == 1
    np.testing.assert_allclose([own.scores for own in given], [own.scores for own in alone], atol=1e-4)

    append_line(FILE, line_for(given[0].row, ["Cancel order"]))
    later = review_order(task, rows_for(task, data, Corrections([FILE])), Corrections([FILE])).candidates
    assert WRONG["message"] not in [candidate.row.message for candidate in later]

    # The program scores rows that are new to it, and a row that differs by a word is not shown too.
    new = ["Has my parcel left your warehouse yet?", "Has my parcel left the warehouse yet?"]
    rows = rows_for(task, [{"message": message, "tools": []} for message in new])
    (only,) = review_order(task, rows, Corrections(), program).candidates
    np.testing.assert_allclose(only.scores, screen_of(program).judge([only.row.conversation])[0].scores, atol=1e-3)


@pytest.fixture
def server(request):
    """Three rows, and 200 tools. Its parameter is `max_tools`."""
    tools = {f"tool_{number}": f"Does job {number}" for number in range(198)}
    tools |= {"bookHotel": "", "<i>refund</i>": MARKUP}
    task = nlt_dspy.Selector(tools, lm="none", max_tools=getattr(request, "param", None)).task
    scores = np.linspace(0.9, 0, 200)
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARKUP}]
    rows = [Row(message=MARKUP, tools=["tool_7"], history=history), Row(message="Second"), Row(message="退货")]
    session = ReviewSession(task, [ReviewRow(row, scores, ["tool_0"], "wrong") for row in rows], FILE)
    root = f"/{'a' * 32}/"
    running = uvicorn.Server(uvicorn.Config(review_app(session, root), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        port, thread = listening.getsockname()[1], threading.Thread(target=running.run, args=[[listening]])
        thread.start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}{root}", root=root, server_port=port, session=session)
        running.should_exit = True
        thread.join()


def test_only_the_page_itself_may_read_or_answer(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        answer = {"row": client.get("review").json()["rows"][1], "tools": ["tool_1"]}
        rebound = {"Host": f"other.example:{server.server_port}"}
        assert client.get("review", headers=rebound).status_code == 403
        others = [{"Origin": origin} for origin in ("https://other.example", "null", "http://127.0.0.1:1")]
        others += [rebound | {"Origin": f"http://{rebound['Host']}"}]
        for headers in others:
            assert client.post("answer", json=answer, headers=headers).status_code == 403
        assert client.post("answer", json=answer, headers={"Content-Type": "text/plain"}).is_client_error
        for odd in ({"tools": ["unknown"]}, {"row": "stale"}, {"tools": 3}):
            assert client.post("answer", json=answer | odd).is_client_error
        assert client.get("server.py").status_code == 404
        assert not FILE.exists()
        assert client.post("answer", json=answer).status_code == 200
    assert saved() == [("Second", ["tool_1"])]


@pytest.mark.parametrize("root", ["/", f"/{'0' * 32}/"])
def test_an_address_without_the_secret_gets_nothing_and_is_not_told_it(server, root):
    answer = {"row": server.session.overview()["rows"][0], "tools": []}
    with httpx.Client(base_url=server.url.replace(server.root, root), trust_env=False) as client:
        replies = [client.get(path) for path in ("", "review", f"rows/{answer['row']}")]
        replies += [client.post(path, json=answer) for path in ("answer", "undo")]
    assert {reply.status_code for reply in replies} == {403}
    assert not any(server.root in reply.text for reply in replies) and not FILE.exists()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("There is no chromium on PATH. On Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET.split())


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        yield opened


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@pytest.mark.slow
def test_the_page_works_from_the_keyboard_with_200_tools(server, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(server.url)
    expect(page.locator(".turn .text")).to_have_text(["Hello", MARKUP, MARKUP])
    expect(page.get_by_role("option")).to_have_count(200)
    assert page.locator("main img, main b, main i").count() == 0

    press(page, "2", "/", *"refund", "Enter", "Enter")  # The label is second, after the suggested tool.
    expect(page.locator("#position")).to_have_text("Row 2 of 3")
    assert saved() == [(MARKUP, ["<i>refund</i>"])]

    press(page, "=", "ArrowDown", "Space", "Enter")
    expect(page.locator("#position")).to_have_text("Row 3 of 3")
    press(page, "1", "0", "Enter")
    expect(page.locator("#done")).to_be_visible()
    assert saved()[1:] == [("Second", ["tool_0", "tool_1"]), ("退货", [])]

    page.reload()
    expect(page.locator("#tally")).to_have_text("3 answered, 2 changed")
    press(page, "Control+z", "Control+z")
    expect(page.locator("#position")).to_have_text("Row 2 of 3")
    assert saved() == [(MARKUP, ["<i>refund</i>"])]
    press(page, "ArrowLeft")
    expect(page.get_by_role("option", selected=True)).to_contain_text("<i>refund</i>")
    assert all(url.startswith(server.url) for url in requested)


@pytest.mark.slow
def test_no_slip_saves_or_undoes_a_row(server, page):
    page.goto(server.url)
    expect(page.locator("#position")).to_have_text("Row 1 of 3")
    page.get_by_role("button", name="Save").dblclick(delay=100)
    expect(page.locator("#position")).to_have_text("Row 2 of 3")
    press(page, *"bus")
    expect(page.locator("#search")).to_have_value("bus")
    press(page, "Escape", "ArrowRight")
    expect(page.locator("#position")).to_have_text("Row 3 of 3")
    assert saved() == [(MARKUP, ["tool_7"])]


@pytest.mark.slow
@pytest.mark.parametrize("server", [1], indirect=True)
def test_a_search_ticks_one_tool_and_ends(server, page):
    page.goto(server.url)
    expect(page.locator("#position")).to_have_text("Row 1 of 3")
    for typed, key, name in [
        ("hotels", "1", "bookHotel"),
        ("hotel", "Enter", "bookHotel"),
        ("l_15", "Enter", "tool_15"),
    ]:
        press(page, *typed, key)
        expect(page.get_by_role("option", selected=True)).to_contain_text(name)
        expect(page.locator("#search")).to_have_value("")
    press(page, *"refund")
    page.get_by_role("button", name="Skip").click()
    expect(page.get_by_role("option")).to_have_count(200)
    with pytest.raises(nlt_dspy.InputError, match="max_tools: 1"):
        server.session.answer(server.session.overview()["rows"][0], ["tool_1", "tool_2"])


@pytest.mark.slow
def test_an_answer_that_cannot_be_saved_says_so_and_stays(server, page):
    FILE.mkdir()
    page.goto(server.url)
    expect(page.locator("#position")).to_have_text("Row 1 of 3")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#status.error")).to_contain_text("corrections")
    expect(page.locator("#tally")).to_have_text("0 answered, 0 changed")
    expect(page.locator("#position")).to_have_text("Row 1 of 3")


@pytest.mark.slow
@pytest.mark.model
def test_the_command_saves_an_answer_and_leaves_the_rows_alone(page):
    Path("shop").mkdir()
    shutil.copy(SHOP / "task.yaml", "shop")
    rows = "".join(json.dumps(row) + "\n" for row in [*shop_rows(), WRONG])
    Path("shop/train.jsonl").write_text(rows)
    with subprocess.Popen([NLT, "review", "shop"], stdout=subprocess.PIPE, text=True) as process:
        try:
            page.goto(re.search(r"http://\S+", process.stdout.readline())[0])
            expect(page.locator(".message .text")).to_have_text(WRONG["message"])
            press(page, "=", "Enter")
            expect(page.locator("#tally")).to_have_text("1 answered, 1 changed")
        finally:
            process.terminate()
        assert "Next: nlt compile shop" in process.stdout.read()
    assert saved("shop" / FILE) == [(WRONG["message"], ["Cancel order"])]
    assert Path("shop/train.jsonl").read_text() == rows


def test_a_task_with_no_rows_is_refused():
    shutil.copy(SHOP / "task.yaml", ".")
    ran = nlt("review", ".")
    assert ran.code == 2 and "no labelled rows" in ran.err
