import base64
import csv
import io
import json
import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup
from support.command import nlt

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
    assert all(tag.get("src", tag.get("href")).startswith("data:") for tag in page.select("[src], [href]"))
    assert not any(word in page.style.text for word in ("url(", "@import"))
    plots = {image["alt"]: base64.b64decode(image["src"].partition(",")[2]) for image in page.select("img")}
    drawn = {name: ElementTree.fromstring(svg) for name, svg in plots.items()}
    assert TOOL[:15] in "".join(drawn["Which tools are confused"].itertext())


def test_hostile_text_stays_text_in_the_csv_files():
    files = run_files(hostile())
    assert table(files["wrong.csv"])[1] == [f"'{MESSAGE}", f"'{TOOL}", "Refund", f"'{THINKING}"]
    assert table(files["tools.csv"])[1][0] == f"'{TOOL}"
    assert table(leaderboard_csv([hostile()]))[1][:2] == [f"'{TOOL}"] * 2


def test_a_sweep_is_ranked_by_validation_with_differences_from_the_winner():
    right, wrong = ([outcome(f"m{n}", ["Refund"], tools) for n in range(4)] for tools in (["Refund"], []))
    runs = [run_of(*right, name="tests well", validation=0.5), run_of(*wrong, name="validates well", validation=0.9)]
    assert [row[1:5] for row in cells(parsed(report_of(runs, ranked=True)).select(".board tr"))] == [
        ["validates well 4 rows", "90.0", "0.0 0.0 to 0.0", "–"],
        ["tests well 4 rows", "50.0", "100.0 100.0 to 100.0", "+100.0 +100.0 to +100.0"],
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
    assert page.select('img[alt="Variance over repeats"]')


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


def test_the_page_opens_with_the_demands_and_what_to_fix():
    run = run_of(
        outcome("a", ["Refund"], ["Parcel"]),
        outcome("b", [], ["Parcel"]),
        outcome("c", ["Agent"], ["Agent"]),
        demands=[{"key": "min_recall", "wanted": 0.9, "tool": "Refund"}],
        training_rows={"Refund": 2, "Parcel": 40, "Agent": 40},
    )
    page = BeautifulSoup(report_of([run]), "html.parser")
    assert "misses 1 of your 1 demand" in page.select_one("section > div").text
    confused, scarce, doubted = (
        [" ".join(li.stripped_strings) for li in box.select("li")] for box in page.select(".advice > div")
    )
    assert (confused, scarce) == (["Parcel and Refund 1 row"], ["Refund 2 training rows"])
    assert [text[:3] for text in doubted] == ["“b”"]
    assert [caption.text for caption in page.select("figcaption")] == ["Refund", "Agent"]
    assert "Parcel" in page.select_one(".untested").text


def test_a_doubted_reply_is_shown_after_its_question_and_a_notes_code_as_code():
    offer = [{"role": "assistant", "content": "Shall I refund it?"}]
    run = run_of(outcome("Sure", [], ["Refund"], history=offer), notes=["Try `<b>`."])
    page = BeautifulSoup(report_of([run]), "html.parser")
    assert page.select(".advice li")[-1].text.startswith("After: Shall I refund it?“Sure”")
    assert page.select_one(".note code").text == "<b>"


def test_sure_nos_do_not_drown_the_calibration_error():
    run = run_of(outcome("a", [], ["Parcel"]), *(outcome(str(number), [], []) for number in range(99)))
    assert run.metrics["calibration_error"] < 0.01
    assert run.metrics["contested_calibration_error"] == pytest.approx(0.9)
