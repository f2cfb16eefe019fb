import csv
import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from support import world
from support.command import nlt

from nlt_dspy import lab
from nlt_dspy.lab.measuring.outcome import Arguments, Outcome
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.lab.report.page import leaderboard_csv, report_of, run_files
from nlt_dspy.lm.sending import Usage

TOOL = "=1+1 '\"><b id=hostile>$x^$"
MESSAGE = '@SUM(A1) </td></script><script>document.title="hostile"</script>{{ 7 * 7 }}'
THINKING = "-2 <img id=hostile src=x onerror=alert(1)>\nsecond, line"


def outcome(message, expected, tools, **more):
    scores = dict.fromkeys(expected, 0.3) | dict.fromkeys(tools, 0.9)
    usage = Usage(input_tokens=100, output_tokens=10)
    return Outcome(message=message, expected=expected, tools=tools, scores=scores, usage=usage, seconds=0.2, **more)


def run_of(*outcomes, name="LM compiled", task="Desk", **more):
    names = sorted({"Refund", "Parcel", *(name for own in outcomes for name in (*own.expected, *own.tools))})
    outcomes = [own.but(cluster=[one.message for one in outcomes].index(own.message)) for own in outcomes]
    settings = {"task": task} | more.pop("settings", {})
    return Run(name=name, settings=settings, thresholds=dict.fromkeys(names, 0.5), outcomes=outcomes, **more)


def hostile(**more):
    history = [{"role": "user", "content": MESSAGE}]
    return run_of(
        outcome(MESSAGE, [TOOL], ["Refund"], thinking=THINKING, history=history),
        outcome("a parcel", ["Parcel"], []),
        outcome("money", ["Refund"], ["Refund"]),
        outcome("unreadable", ["Parcel"], [], error=THINKING),
        **{"name": TOOL, "task": TOOL, "notes": [MESSAGE]} | more,
    )


def parsed(page):
    return BeautifulSoup(page, "html.parser")


def cells(rows):
    return [[" ".join(cell.get_text(" ").split()) for cell in row.select("td")] for row in rows if row.select("td")]


def table(text):
    return list(csv.reader(io.StringIO(text.removeprefix("\ufeff"))))


def sweep_page():
    runs = [hostile(validation=size / 100, settings={"series": TOOL, "train_rows": size}) for size in (10, 20)]
    return report_of(runs, MESSAGE, [THINKING], ranked=True)


@pytest.mark.parametrize(
    "page",
    [
        lambda: report_of([hostile()]),
        lambda: report_of([run_of(outcome(MESSAGE, [TOOL], [TOOL], history=hostile().outcomes[0].history)), hostile()]),
        sweep_page,
    ],
    ids=["run", "comparison", "sweep"],
)
def test_hostile_text_stays_text_in_a_page_that_needs_no_other_file(page):
    page = parsed(page())
    assert not page.select("#hostile")
    [script] = page.select("script")
    assert "hostile" not in script.text
    assert all(text in page.select_one(".wrong").text for text in (TOOL, MESSAGE, THINKING))
    assert json.loads(page.select_one("[data-tools]")["data-tools"]) == [TOOL, "Refund"]
    assert all(tag.get("src", tag.get("href")).startswith(("data:", "#")) for tag in page.select("[src], [href]"))
    assert not any(word in page.style.text for word in ("url(", "@import"))
    assert TOOL in [plot["aria-label"] for plot in page.select("svg")]


def test_hostile_text_stays_text_in_the_csv_files():
    files = run_files(hostile())
    assert table(files["wrong.csv"])[1][:4] == [f"'{MESSAGE}", f"'{TOOL}", "Refund", f"'{THINKING}"]
    assert table(files["tools.csv"])[1][0] == f"'{TOOL}"
    assert table(leaderboard_csv([hostile()]))[1][:2] == [f"'{TOOL}"] * 2


def test_a_sweep_is_ranked_by_validation_with_differences_from_the_winner():
    right, wrong = ([outcome(f"m{n}", ["Refund"], tools) for n in range(4)] for tools in (["Refund"], []))
    runs = [run_of(*right, name="tests well", validation=0.5), run_of(*wrong, name="validates well", validation=0.9)]
    assert [row[1:5] for row in cells(parsed(report_of(runs, ranked=True)).select(".board tr"))] == [
        ["validates well 4 rows", "0.900", "0.000 0.00 to 0.00", "–"],
        ["tests well 4 rows", "0.500", "1.000 1.00 to 1.00", "+1.000 +1.00 to +1.00"],
    ]
    assert [row[1] for row in table(leaderboard_csv(runs))[1:]] == ["validates well", "tests well"]


def test_the_leaderboard_counts_unreadable_rows_before_and_after_the_retry():
    mended = outcome("a", ["Refund"], ["Refund"]).but(usage=Usage(malformed=1, retried=1))
    lost = outcome("b", ["Refund"], [], error="unreadable").but(usage=Usage(malformed=2, retried=1))
    run = run_of(mended, lost)
    assert "2 / 1" in cells(parsed(report_of([run])).select(".board tr"))[0]
    saved = dict(zip(*table(leaderboard_csv([run])), strict=True))
    assert [saved[key] for key in ("malformed", "retried", "failed")] == ["3", "2", "1"]


def test_repeats_are_plotted_and_a_repeated_mistake_is_listed_once():
    rows = [("always", []), ("never", ["Refund"])]
    run = run_of(*(outcome(text, ["Refund"], tools, repeat=n) for n in range(3) for text, tools in rows))
    page = parsed(report_of([run]))
    assert "2 rows × 3" in page.select_one(".board").text
    assert [row[0] for row in cells(page.select(".wrong tr"))] == ["always 3 times"]
    assert len(page.select('svg[aria-label="Variance over repeats"] circle')) == 3


def test_a_run_in_which_every_row_failed_has_a_report():
    page = parsed(report_of([run_of(outcome("a parcel", ["Parcel"], [], error="no verdict"))]))
    assert cells(page.select(".wrong tr")) == [["a parcel", "Parcel", "failed", "no verdict"]]


def test_comparing_two_runs_lists_the_rows_that_changed():
    answers = {"mended": ([], ["Refund"]), "same": ([], []), "spoilt": (["Refund"], []), "moved": ([], ["Parcel"])}
    for side, folder in enumerate(("before", "after")):
        run_of(*(outcome(text, ["Refund"], tools[side]) for text, tools in answers.items())).save(folder)
    ran = nlt("report", "before", "after")
    assert "Rows that changed: 3." in ran.out
    assert "broke: 'spoilt': Refund -> no tool" in ran.out
    assert cells(parsed(Path("report.html").read_text()).select(".changed tr")) == [
        ["broke", "spoilt", "Refund", "Refund", "no tool"],
        ["still wrong", "moved", "Refund", "no tool", "Parcel"],
        ["fixed", "mended", "Refund", "no tool", "Refund"],
    ]


def test_runs_with_no_message_in_common_are_not_paired():
    for name in ("a", "b"):
        run_of(outcome(name, ["Refund"], [])).save(name)
    assert "no message in common" in nlt("report", "a", "b").out


@pytest.mark.parametrize(("arguments", "words"), [(["absent"], "no run"), (["a", "--out", "a/run.json"], ".html")])
def test_bad_arguments_are_refused(arguments, words):
    ran = nlt("report", *arguments)
    assert ran.code == 2
    assert words in ran.err


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_tool_filter_works_in_a_browser(tmp_path):
    try_each = """<script>
    const select = document.querySelector("select"), shown = {};
    for (const option of [...select.options].reverse()) {
      select.value = option.value;
      select.dispatchEvent(new Event("change"));
      shown[option.text] = [...document.querySelectorAll("[data-tools]")].filter(row => row.offsetHeight).length;
    }
    document.body.dataset.shown = JSON.stringify(shown);
    </script></body>"""
    (page := tmp_path / "report.html").write_text(report_of([hostile()]).replace("</body>", try_each))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync" + " --no-sandbox" * (os.geteuid() == 0)
    own = [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    command = ["chromium", *flags.split(), *own, page.as_uri()]
    shown = parsed(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert json.loads(shown.body["data-shown"]) == {"all": 3, "Parcel": 2, "Refund": 1, TOOL: 1}
    assert shown.title.text == TOOL


def test_wrong_arguments_are_shown_as_calls():
    filled = Arguments(calls=[{"name": "Refund", "arguments": {"item": "<b>café"}}], right=0, expected=1, success=False)
    page = parsed(report_of([run_of(outcome("money", ["Refund"], ["Refund"], arguments=filled))]))
    assert cells(page.select("table.wrong tr"))[0][-1] == 'Wrong arguments: Refund(item="<b>café")'


def test_a_curve_shows_no_precision_that_the_scores_cannot_reach():
    alike = [outcome(str(n), ["Refund"] * (n == 0), []).but(scores={"Refund": 0}) for n in range(4)]
    curves = [line["points"] for line in parsed(report_of([run_of(*alike)])).select("polyline")]
    assert "100.0,75.0 0.0,75.0" in curves


def fixes(run):
    return {item.h3.text: item for item in parsed(report_of([run])).select(".advice > li")}


def test_the_page_opens_with_a_verdict_beside_a_baseline_and_the_demands():
    run = run_of(
        outcome("a", ["Refund"], ["Parcel"]),
        *(outcome(text, [], []) for text in "bc"),
        outcome("d", ["Agent"], ["Agent"]),
        demands=[{"key": "min_recall", "wanted": 0.9, "tool": "Refund"}],
    )
    page = parsed(report_of([run]))
    opening = page.select_one(".verdict")
    assert (
        opening.b.text
        == "It picks exactly the right tools for 75.0% of 4 rows. Always choosing no tool would get 50.0%."
    )
    assert "misses 1 of your 1 demand" in opening.text
    assert [caption.text for caption in page.select("figcaption")] == ["Parcel", "Refund", "Agent"]


def test_fixes_are_ranked_by_their_errors_and_lead_to_their_rows():
    folder = world.task_folder()
    run = run_of(
        *(outcome(f"chat {n}", [], ["Parcel"], place=f"{folder}/test.jsonl, line {n}") for n in range(3)),
        outcome("a", ["Refund"], ["Parcel"]),
        outcome("b", ["Agent"], []),
        outcome("c", ["Agent"], ["Refund"]),  # One row does not make them a confused pair.
        outcome("d", ["Parcel"], ["Refund"]),
        training_rows={"Refund": 2, "Parcel": 40, "Agent": 40},
        undescribed=["Agent"],
    )
    found = fixes(run)
    assert [(title, item.summary.text) for title, item in found.items()] == [
        ("The worst tool is Parcel", "5 wrong rows"),
        ("Labels that may be wrong", "3 wrong rows"),
        ("Messages that need no tool get one", "3 wrong rows"),
        ("Under 10 training rows: Refund", "3 wrong rows"),
        ("Parcel and Refund are confused", "2 wrong rows"),
        ("No description: Agent", "2 wrong rows"),
    ]
    doubted = found["Labels that may be wrong"]
    assert (doubted.code.text, doubted.a.text) == ("nlt review desk --data desk/test.jsonl", "desk/test.jsonl, line 0")
    assert "chat 0" in parsed(report_of([run])).select_one(doubted.a["href"]).text


def test_a_confirmed_row_is_not_called_mislabelled():
    assert "Labels that may be wrong" in fixes(run_of(outcome("a", [], ["Parcel"])))
    assert "Labels that may be wrong" not in fixes(run_of(outcome("a", [], ["Parcel"], reviewed=True)))


def test_a_request_that_the_logged_agent_put_off_is_pointed_out():
    asked_first = [{"role": "user", "content": "a parcel"}, {"role": "assistant", "content": "Which order?"}]
    rows = [{"message": "a parcel", "tools": []}, {"message": "41", "history": asked_first, "tools": ["Parcel"]}]
    run = lab.evaluate(world.selector(), [*rows, {"message": "a human", "tools": []}], track=False, progress=False)
    assert [row.text[:8] for row in fixes(run)["Clear requests are labelled “no tool”"].select("li")] == ["a parcel"]


def test_a_row_after_a_result_shows_what_was_done_and_differs_from_the_one_before():
    call = {"id": "1", "type": "function", "function": {"name": "Parcel", "arguments": '{"order": 41}'}}
    history = [
        {"role": "user", "content": "both"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "late", "tool_call_id": "1", "name": "Parcel"},
    ]
    run = run_of(
        outcome("both", ["Parcel"], []), outcome("both", ["Parcel"], [], history=history), notes=["Try `<b>`."]
    )
    assert [row[-1] for row in table(run_files(run)["wrong.csv"])[1:]] == [
        "",
        'assistant: called Parcel {"order": 41}\nParcel returned: late',
    ]
    page = parsed(report_of([run]))
    shown = cells(page.select(".wrong tr"))[1][0]
    assert shown == 'both then assistant: called Parcel {"order": 41} then Parcel returned: late'
    assert page.select_one(".note code").text == "<b>"


@pytest.mark.parametrize(("ahead", "side"), [(2, "ahead of"), (12, "ahead of"), (0, "level with"), (-2, "behind")])
def test_a_sweeps_report_names_its_winner_and_says_whether_its_lead_is_real(ahead, side):
    def missing(count, **known):
        return run_of(*(outcome(f"m{n}", ["Refund"], [] if n < count else ["Refund"]) for n in range(30)), **known)

    runs = [missing(ahead, name="other", validation=0.8), missing(-ahead, name="best", validation=0.9)]
    said = parsed(report_of(runs, ranked=True)).select_one(".verdict b").text
    assert said.startswith(f"The validation rows chose “best” as the winner. On the test rows it is {side} “other”")
    assert ("is more than chance" if ahead == 12 else "could be chance") in said


def test_a_comparison_draws_each_runs_own_learning_curve():
    runs = [run_of(outcome("a", [], []), name=name, curve=[(10, 0.5), (20, 0.7)]) for name in ("before", "after")]
    plot = parsed(report_of(runs)).select_one('svg[aria-label="Learning curve"]')
    assert [line["points"] for line in plot.select("polyline")] == ["140.0,170.0 280.0,102.0"] * 2
    assert "before: the screen" in plot.parent.text and "after: the screen" in plot.parent.text


def test_sure_nos_do_not_drown_the_calibration_error():
    run = run_of(outcome("a", [], ["Parcel"]), *(outcome(str(number), [], []) for number in range(99)))
    assert run.metrics["calibration_error"] < 0.01
    assert run.metrics["contested_calibration_error"] == pytest.approx(0.9)
