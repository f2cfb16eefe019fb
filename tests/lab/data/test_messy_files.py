"""Files as people really save them."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pytest
from support import world
from support.command import nlt

from nlt_dspy import InputError, lab, limits, read_tools
from nlt_dspy.errors import suggest
from nlt_dspy.lab.data.spreadsheets import csv_text

FILES = Path(__file__).parents[2] / "cases" / "files"
STATUS, CODES = "Order status", "Discounts"


def read(source, text=None, **options):
    if text is not None:
        Path(source).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [(row.message, row.tools) for row in lab.read_data(source, **options)]


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("apostrophe-list.csv", [[STATUS, CODES]]),
        ("label-a-b.csv", [[STATUS, CODES]]),
        ("onehot-and-category.csv", [[STATUS], [CODES]]),
    ],
)
def test_no_label_is_dropped(name, labels):
    assert [tools for _, tools in read(FILES / name)] == labels


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("mixed-encoding.csv", "line 5: .* UTF-8"),
        ("formula-uncached.xlsx", r"row \d.*Open the workbook"),
        ("quotes.tsv", "line 3"),
        ("no-label-cell.csv", "row 3: it has no labels"),
        ("short-row.csv", "row 3: it has no labels.* row 4"),
    ],
)
def test_what_is_ambiguous_is_refused(name, said):
    with pytest.raises(InputError, match=said):
        read(FILES / name)


def test_a_merged_label_holds_for_each_row():
    assert all(tools for _, tools in read(FILES / "merged-labels.xlsx"))


def test_an_escaped_line_break_is_one():
    assert [message for message, _ in read(FILES / "x000d.xlsx") if "\n" in message and "_x" not in message]


@pytest.mark.parametrize(
    ("cell", "tools"), [(b't="str"><f>Z9</f><v/>', []), (b'><f t="shared" si="0"/><v>7</v>', ["7"])]
)
def test_a_formula_is_read_by_its_saved_value(cell, tools):
    book = openpyxl.Workbook()
    for row in (["message", "tools"], ["Hi", "=Z9"]):
        book.active.append(row)
    book.save("unsaved.xlsx")
    with zipfile.ZipFile("unsaved.xlsx") as source, zipfile.ZipFile("saved.xlsx", "w") as saved:
        for name in source.namelist():  # As Excel saves them.
            saved.writestr(name, re.sub(b'<c r="B2">.*?</c>', b'<c r="B2" ' + cell + b"</c>", source.read(name)))
    assert read("saved.xlsx") == [("Hi", tools)]
    with pytest.raises(InputError, match="row 2, column B: the formula"):
        read("unsaved.xlsx")


@pytest.mark.parametrize(
    ("name", "language"),
    [("russian-windows.csv", "cp1251"), ("polish-windows.csv", "cp1250")],
)
def test_a_code_page_of_windows_is_read_as_typed(name, language):
    with pytest.warns(UserWarning, match=language):
        assert read(FILES / name) == read("clean.csv", (FILES / name).read_text(language))


@pytest.mark.parametrize(
    ("message", "page"),
    [
        ("mañana", "cp1252"),
        ("Où est le café ?", "cp1252"),
        ("It’s £5 too much", "cp1252"),
        ("Hol van a csomagom? Előre köszönöm", "cp1250"),
        ("私の注文はどこにありますか。返金してください。", "cp932"),
    ],
)
@pytest.mark.parametrize("english", [0, 300])
def test_one_line_in_a_code_page_is_read_as_typed_however_far_down(message, page, english):
    text = "message;tools\n" + f"{'Where is my order? ' * 40};Status\n" * english + f"{message};Refund\n"
    with pytest.warns(UserWarning, match=page):
        assert read("a.csv", text.encode(page))[-1] == (message, ["Refund"])


@pytest.mark.parametrize(
    ("message", "page"),
    [("Perché è così?", "cp1252"), ("naïve", "cp1252"), ("Lunedì è festa", "cp1252"), ("注文はどこですか", "cp932")],
)
def test_a_few_letters_that_the_detector_takes_for_another_page_are_refused(message, page):
    with pytest.raises(InputError, match=r"a\.csv: its encoding cannot be told.* Save it as UTF-8"):
        read("a.csv", f"message;tools\n{message};Refund\n".encode(page))


@pytest.mark.filterwarnings("ignore:.*read as")
@pytest.mark.parametrize(
    ("page", "messages"),
    list(
        {
            "cp1250": ["Chcę zwrócić", "Děkuji", "Gdzie jest moja przesyłka?", "Köszönöm, erős"],
            "cp1251": ["да", "Отмена", "Где мой заказ?"],
            "cp1252": ["Lunedì è festa", "È già lunedì?", "Größe ändern", "¿Dónde está?", "Não sei"],
            "cp1253": ["Πού είναι"],
            "cp1254": ["Siparişim nerede?", "Teşekkürler, iptal ettiğim"],
            "cp1255": ["איפה ההזמנה"],
            "cp932": ["注文はどこ"],
            "gb18030": ["我的订单"],
        }.items()
    ),
)
def test_a_short_file_is_read_as_typed_or_refused_and_never_garbled(page, messages):
    for message in messages:
        try:
            assert read("a.csv", f'message,tools\n"{message}",x\n'.encode(page)) == [(message, ["x"])]
        except InputError as error:
            assert "Save it as UTF-8" in str(error)


@pytest.mark.parametrize("message", ["José is here", "Renée Müller", "perché no"])
def test_a_few_letters_that_the_likely_pages_share_are_read(message):
    with pytest.warns(UserWarning, match="read as cp125"):
        assert read("a.csv", f"message;tools\n{message};Refund\n".encode("cp1252"))[0][0] == message


def test_a_workbooks_empty_label_cell_needs_no_tool():
    book = openpyxl.Workbook()
    for row in (["message", "tools"], ["Hi"], ["Where", "A"]):
        book.active.append(row)
    book.save("rows.xlsx")
    assert read("rows.xlsx") == [("Hi", []), ("Where", ["A"])]


def test_a_rotated_log_past_the_limit_gives_its_newest_rows(monkeypatch):
    monkeypatch.setattr(limits, "ROWS", 3)
    Path("log.20260101T000000000000Z-aaaa.jsonl").write_bytes(b"\0 is never read")
    for name, messages in (("log.20260102T000000000000Z-aaaa.jsonl", "ab"), ("log.jsonl", "cd")):
        Path(name).write_text("".join(json.dumps({"message": text, "tools": ["A"]}) + "\n" for text in messages))
    with pytest.warns(UserWarning, match="newest 3 rows"):
        assert [message for message, _ in read("log.jsonl")] == ["b", "c", "d"]
    assert nlt("init", "desk", "--from", "log.jsonl").code == 0
    assert len(read("desk/train.jsonl")) == 3


def test_a_file_of_tools_may_hold_comments_and_trailing_commas():
    Path("tools.json").write_text('// Ours.\n[\n{"name": "mail", "description": "See http://a.example"}, /* x */\n]')
    assert nlt("init", "desk", "--from", "tools.json").code == 0
    assert [(tool.name, tool.description) for tool in read_tools("desk/task.yaml")] == [
        ("mail", "See http://a.example")
    ]


def test_yaml_that_is_cut_at_a_hash_is_named(recwarn):
    Path("tools.yaml").write_text("find: look up order #12\nstop: 'cancel order #12'\nmail: send it  # By post.\n")
    read_tools("tools.yaml")
    assert [str(warning.message).partition(" for")[0] for warning in recwarn] == [
        "tools.yaml, line 1: YAML takes '#12'"
    ]


@pytest.mark.parametrize(
    "header", ["Label A,Label B", "Label (1),Label (2)", "Primary intent,Secondary intent", "tools,Tool 2"]
)
def test_a_family_of_label_columns(header):
    assert read("rows.csv", f"text,{header}\nHi,a,b\n") == [("Hi", ["a", "b"])]


@pytest.mark.parametrize(
    "cell", ["[Driver's licence, b]", """["Driver's licence", 'b']""", """["Driver's licence" 'b']"""]
)
def test_a_list_in_a_cell(cell):
    assert read("rows.csv", csv_text(["message", "tools"], [["Hi", cell]])) == [("Hi", ["Driver's licence", "b"])]


@pytest.mark.parametrize("mark", "\t,;")
def test_quotation_marks_inside_a_cell_stay(mark):
    text = f'message{mark}tools\n"Air Max" in a 9?{mark}a\n"say ""hi"""{mark}b\n"Hi,\nthere"{mark}b\n'
    assert read("rows.csv", text) == [('"Air Max" in a 9?', ["a"]), ('say "hi"', ["b"]), ("Hi,\nthere", ["b"])]


def test_a_quote_that_takes_in_rows_is_refused():
    with pytest.raises(InputError, match="line 3"):
        read("rows.csv", 'message,tools\nHi,a\n"Where,a\nthe monitor 27",b\n')


def test_a_row_is_not_taken_for_the_header():
    Path("inbox.csv").write_text((FILES / "unknown-header.csv").read_text().replace("Body", "Words"))
    ran = nlt("select", world.task_folder(), "--input", "inbox.csv", "--show-prompt")
    assert ran.code == 2
    assert "'Ticket', 'Words', 'Type'" in ran.err
    assert "--message-column" in ran.err
    ran = nlt("select", "desk", "--input", FILES / "unknown-header.csv", "--show-prompt")
    assert "Read 4 rows" in ran.err
    assert "messages in 'Body'" in ran.err


def test_a_log_may_be_torn_at_any_byte():
    line = json.dumps({"message": 'Größe "9"\t', "tools": ["a"], "scores": {"a": 1e-7}, "x": None}, ensure_ascii=False)
    whole = f"{line}\n".encode()
    for end in range(2, len(whole) - 1):
        for text in (whole + whole[:end] + b"\n" + whole, whole[:end] + b"\n" + whole * 2, whole * 2 + whole[:end]):
            with pytest.warns(UserWarning, match="skipped line"):
                assert len(read("log.jsonl", text)) == 2
    with pytest.warns(UserWarning, match="line 2"):
        assert len(read(FILES / "torn-log.jsonl")) == 2


def test_a_nul_hides_no_formula():
    assert csv_text(["message"], [["\0=1+1"]]).splitlines()[1] == "'=1+1"


RASA = """version: "3.1"
nlu:
- intent: parcel
  examples: |
    - where is [order 5](order) now
    - is it in [Rome]{"entity": "city"}?
- synonym: x
  examples: |
    - y
- intent: refund+human
  examples:
  - text: |
      money and a person
- intent: out_of_scope
  examples: |
    - lunch
"""


def test_rasa():
    assert read("nlu.yml", RASA, none_label="Out of scope") == [
        ("where is order 5 now", ["parcel"]),
        ("is it in Rome?", ["parcel"]),
        ("money and a person", ["refund", "human"]),
        ("lunch", []),
    ]


@pytest.mark.parametrize("data", [{"rasa_nlu_data": {"common_examples": []}}, [{"data": [], "isTemplate": False}]])
def test_other_tools_exports_are_said_to_be_unsupported(data):
    with pytest.raises(InputError, match="not supported"):
        read("rows.json", json.dumps(data))


def test_names_win_over_numbers():
    assert read([{"text": "Hi", "label": 3, "label_text": "a"}]) == [("Hi", ["a"])]
    assert read([{"text": "Hi", "a": 0, "b": 1, "labels": [0, 1]}]) == [("Hi", ["b"])]
    with pytest.raises(InputError, match="labels are numbers"):
        lab.evaluate(world.selector(), [{"text": "Hi", "label": 3}])


@pytest.mark.parametrize(
    ("source", "asked"),
    [("a/b", ("train",)), ("a/b:test", ("test",)), ("a/b:en:test", ("en", "test")), ("a/b:train[:5]", ("train[:5]",))],
)
def test_a_hub_configuration(source, asked, monkeypatch):
    def load(name, *configuration, split):
        assert (name, *configuration, split) == ("a/b", *asked)
        return datasets.Dataset.from_list([{"text": "Hi", "label": "a"}])

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert read(f"hf:{source}") == [("Hi", ["a"])]


def test_only_a_near_name_is_offered():
    assert (suggest("refnd", world.TOOLS), suggest("lunch", world.TOOLS)) == ("Did you mean 'Refund'?", "")


@pytest.mark.parametrize("flags", [[], ["--none-label", "out_of_scope"]])
def test_init_from_labelled_rows(flags):
    Path("nlu.yml").write_text(RASA)
    ran = nlt("init", "desk", "--from", "nlu.yml", *flags)
    assert f"Read 4 rows from nlu.yml (messages in 'message', labels in 'intent'); {len(flags) // 2} need" in ran.err
    assert ("out_of_scope" in Path("desk/task.yaml").read_text()) != bool(flags)
    assert nlt("compile", "desk", "--dry-run").code == 0


def test_init_keeps_a_workbook_as_it_is():
    shutil.copy(FILES / "merged-labels.xlsx", "rows.xlsx")
    assert nlt("init", "desk", "--from", "rows.xlsx").code == 0
    assert Path("desk/train.xlsx").read_bytes() == Path("rows.xlsx").read_bytes()


def test_a_file_of_another_kind_is_not_called_damaged():
    stored = Path(__file__).parents[2] / "formats" / "1"
    for command in (
        ("select", stored / "run" / "run.json", "Hi"),
        ("select", stored / "train.jsonl", "Hi"),
        ("select", stored / "sweep.yaml", "Hi"),
        ("report", stored / "program.json"),
        ("report", stored / "task.yaml"),
    ):
        ran = nlt(*command)
        assert ran.code == 2
        assert " not a " in ran.err
        assert "estore" not in ran.err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"message": "Hi", "tools": ["A"], "messages": [{"role": "user", "content": "Hi"}]}'),
        ("a.csv", "role,content,message,tools\nx,y,Hi,A"),
        ("a.csv", "message,A,Other tools,First class\nHi,1,0,0"),
        ("a.csv", "Total,1,1\nmessage,A,B\nHi,1,0"),
        ("a.csv", "message,category,other category\nHi,A,some words"),
        ("a.json", '[{"message": "Hi", "labels": ["A"], "label": 0}]'),
        ("a.json", '{"data": [\n{"message": "Hi", "tools": ["A"]}\n]}'),
        ("a.yml", "nlu:\n- intent: A\n  examples: |\n    # a remark\n    - Hi\n    # - an old one\n"),
    ],
)
def test_what_only_resembles_another_form_is_not_misread(name, text):
    assert read(name, text) == [("Hi", ["A"])]


def test_tools_may_be_called_tool_a_and_tool_b():
    assert read("a.csv", "message,Tool A,Tool B\nHi,1,0") == [("Hi", ["Tool A"])]


def test_windows_text_that_is_utf8_by_chance():
    assert read("a.csv", "message;tools\nIch weiß…;A\nGrüße;B".encode("cp1252"))[0][0] == "Ich weiß…"


def test_init_tells_tools_from_rows():
    Path("tools.json").write_text('{"query": "Run a SQL query", "mail": "Send mail"}')
    Path("rows.json").write_text('[{"name": "Ann", "message": "Hi", "tools": ["mail"]}]')
    for name in ("tools", "rows"):
        assert nlt("init", name, "--from", f"{name}.json").code == 0
    assert (Path("tools/train.csv").exists(), Path("rows/train.json").exists()) == (True, True)


@pytest.mark.parametrize(("yes", "no"), [("1.00", "0.00"), ("1,00", "0,00"), ("1E+00", "0E+00"), ("1.0", "0")])
def test_marks_may_be_formatted_as_numbers(yes, no):
    assert read("a.csv", f"text;A;B\nHi;{yes};0\nBye;{no};1") == [("Hi", ["A"]), ("Bye", ["B"])]


def test_a_last_row_is_skipped_only_if_it_adds_up_the_marks():
    table, rows = "text,A,B\nHi,1,0\nBye,1,1\n", [("Hi", ["A"]), ("Bye", ["A", "B"])]
    assert read("a.csv", f"{table}Total,2,1") == rows
    assert read("a.csv", f"{table}Total,0,1") == [*rows, ("Total", ["B"])]
