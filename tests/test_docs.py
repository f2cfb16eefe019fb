"""The examples of the README and the docs run, and print what the pages say.

After a change to the encoder, to what a command prints, or to a flag, `make docs` refreshes the pages. Read its diff.
scripts/examples.py says how a page's shell session is run and compared.

In a Python block, the comment beside a `print` is what that prints, unless it ends with a full stop. So is a `text`
block that follows at once. A scripted language model stands in where an example needs one.
"""

import inspect
import re
import shlex
import shutil

import dspy
import pytest
from support.command import ROOT, nlt
from support.scripted import asked, grid_reply, scripted_lm

from scripts import examples, reference
from scripts.examples import PAGES, Step

NEEDS_LANGUAGE_MODEL = re.compile(r"\bdspy\.|DSPy|nlt\.Agent\(")


def python_blocks():
    pattern = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.S)
    return [
        pytest.param(code, output, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (code, output) in enumerate(pattern.findall(page.read_text("utf-8")), 1)
    ]


def reply(request):
    if request.system.startswith("You choose tools"):
        names = re.findall(r"^- (.*?):", request.system, re.M)
        wanted = re.search("where", asked(request), re.I)
        return grid_reply({name: 0.9 if wanted and name == "Order status" else 0.1 for name in names})
    return '[{"order_id": "41"}]' if "JSON list" in request.system else "It arrives on Thursday."


@pytest.mark.parametrize(("code", "output"), python_blocks())
@pytest.mark.model
def test_python_examples_print_what_they_say(code, output, shop_program, monkeypatch):
    shutil.copytree(ROOT / "datasets", "datasets")
    assert nlt("init", "shop", "--sample", "shop").code == 0
    if 'load("shop.json"' in code:
        shutil.copy(shop_program, "shop.json")
    monkeypatch.setattr(dspy, "configure", lambda **_: None)  # It would outlast the test.
    printed = []

    def record(*values, **_):
        printed.append((inspect.currentframe().f_back.f_lineno, " ".join(map(str, values))))

    with dspy.context(lm=scripted_lm(reply) if NEEDS_LANGUAGE_MODEL.search(code) else None):
        exec(code, {"__name__": "example", "print": record})
    for number, text in printed:
        comment = code.splitlines()[number - 1].partition("  # ")[2]
        if comment and not comment.endswith("."):
            assert text == comment
    if output:
        assert "\n".join(text for _, text in printed) == output.rstrip("\n")


@pytest.mark.parametrize("page", examples.SESSIONS, ids=lambda page: page.name)
@pytest.mark.model
def test_shell_sessions_print_what_they_show(page):
    steps = list(examples.run(page))
    assert steps
    for step in steps:
        assert not examples.faults(step), "\n".join([f"$ {step.command}", *step.printed, "Run: make docs"])


@pytest.mark.parametrize(
    ("printed", "holds"),
    [
        (["Refund  0.800", "Parcel  0.900", "Saved after 3 s."], True),
        (["Parcel  0.870", "Refund  0.830", "Saved after 41 s."], True),
        (["Refund  0.700", "Parcel  0.800", "Saved after 3 s."], False),
        (["Refund  0.800", "Return  0.900", "Saved after 3 s."], False),
        (["Refund  0.800", "Parcel  0.900", "Saved after 3 s.", "Warning"], False),
    ],
)
def test_a_session_may_differ_only_as_processors_do(printed, holds):
    step = Step("nlt", ["Refund  0.800", "Parcel  0.900", "Saved after 3 s."], printed, (0, 0))
    assert (not examples.faults(step)) == holds


def test_a_refresh_keeps_the_excerpts_and_changes_no_answer():
    shown = ["...", "Refund 0.1", "Parcel 0.2", "...", "Refund (0.9)"]
    printed = ["Reading", "Parcel 0.3", "Refund 0.4", "Saved", "No tool"]
    step = Step("nlt", shown, printed, (0, 0))
    assert examples.refreshed(step) == ["...", "Parcel 0.3", "Refund 0.4", "...", "Refund (0.9)"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_are_not_run_have_those_flags(page):
    flags = {
        name: {flag for item in command.params for flag in (*item.opts, *item.secondary_opts)}
        for name, command in reference.commands()
    }
    scripts = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S))
    for line in re.findall(r"^(?:\w+=\S+ )*(nlt .*)", scripts.replace("\\\n", ""), re.M):
        [name] = [name for name in flags if f"{line} ".startswith(f"{name} ")]
        own_words = shlex.split(line.partition(" && ")[0], comments=True)
        assert {word.partition("=")[0] for word in own_words if word.startswith("--")} <= flags[name], line


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "Run: python -m scripts.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    for picture in re.findall(r'<img src="(.*?)"', text):
        assert (page.parent / picture).exists(), picture
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
