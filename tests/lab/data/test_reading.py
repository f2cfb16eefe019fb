import csv
import io
import itertools
import json
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest

import nlt_dspy as nlt
from nlt_dspy import lab, limits
from nlt_dspy.conversation.turns import write_turns
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.data.reading import read_messages
from nlt_dspy.lab.data.tables import data_beside
from nlt_dspy.program.task import Task

NAMES = ["Refund", "Order status", "Hours, address"]
TASK = Task.parse({"name": "Desk", "tools": [{"name": name} for name in NAMES]}, "task")
ROWS = [
    ('Café – "money" back; where is it, then?\nThanks', ["Refund", "Order status"]),
    ("NA", []),
    ("None", ["Hours, address"]),
    ("007", ["Order status"]),
]
TABLE = [["message", "tools"], *([message, "|".join(tools)] for message, tools in ROWS)]
OBJECTS = [{"message": message, "tools": tools} for message, tools in ROWS]


def saved(content, name="rows.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def table(rows=TABLE, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("rows.xlsx")
    return "rows.xlsx"


def read(source, **columns):
    return [(row.message, list(row.tools)) for row in rows_for(TASK, lab.read_data(source, **columns))]


SPELLINGS = {
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "bom.csv": table().encode("utf-8-sig"),
    "windows.csv": table(delimiter=";").encode("cp1252"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "title.csv": table([["Messages", "exported in May"], [], *TABLE]),
    "empty-rows.csv": table([TABLE[0], [], ["", ""], *TABLE[1:], [" ", ""], []]),
    "joined.csv": table([*TABLE[:3], TABLE[0], *TABLE[3:]]),
    "padded.csv": table([["", *row, "", ""] for row in TABLE]),
    "fenced.csv": f"```csv\n{table()}```\n",
    "list.json": json.dumps(OBJECTS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "lines.jsonl": "\n\n".join(map(json.dumps, OBJECTS)),
    "lines.json": "\r\n".join(map(json.dumps, OBJECTS)).encode("utf-16"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_file_gives_the_same_rows(name):
    assert read(saved(SPELLINGS[name], name)) == ROWS


def test_a_workbook_is_read_from_the_sheet_that_holds_messages():
    assert read(workbook(Notes=[["Read me"]], Data=[["May"], [], *TABLE])) == ROWS
    assert read(workbook(Data=[["Text", "Refund", "Order status"], [41, True, 0]])) == [("41", ["Refund"])]
    with pytest.raises(nlt.InputError, match="'Train' and 'Test'"):
        read(workbook(Train=TABLE, Test=TABLE))


def test_a_workbook_that_is_damaged_far_down_is_refused():
    with zipfile.ZipFile(workbook(Data=TABLE + TABLE[1:] * 300)) as whole, zipfile.ZipFile("cut.xlsx", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: -500 if name.endswith("sheet2.xml") else None])
    with pytest.raises(nlt.InputError, match=r"cut\.xlsx: cannot be read as an xlsx workbook"):
        read("cut.xlsx")


def test_a_dataset_its_folder_parquet_and_a_frame_give_the_same_rows():
    import datasets

    kinds = {"text": datasets.Value("string"), "labels": datasets.List(datasets.ClassLabel(names=NAMES))}
    numbered = [{"text": message, "labels": list(map(NAMES.index, tools))} for message, tools in ROWS]
    dataset = datasets.Dataset.from_list(numbered, datasets.Features(kinds))
    dataset.save_to_disk("saved")
    dataset.to_parquet("rows.parquet")
    for source in (dataset, "saved", Path("rows.parquet"), datasets.Dataset.from_list(OBJECTS).to_pandas(), OBJECTS):
        assert read(source) == ROWS


def test_a_class_number_is_read_as_its_name():
    import datasets

    def dataset(column, names, number):
        return datasets.Dataset.from_dict({"text": ["hi"], column: [number]}).cast_column(
            column, datasets.ClassLabel(names=names)
        )

    assert read(dataset("label", NAMES, 2)) == [("hi", ["Hours, address"])]
    assert read(dataset("Refund", ["yes", "no"], 0)) == [("hi", ["Refund"])]
    with pytest.raises(nlt.InputError, match="row 1: the label '-1'"):
        read(dataset("label", NAMES, -1))


@pytest.mark.parametrize("header", ["Text,Labels", "QUERY,Intent", " Utterance , label", "User message,Tool names"])
def test_usual_headers_are_known_in_any_case(header):
    assert read(saved(f"{header}\nhi,Refund")) == [("hi", ["Refund"])]


@pytest.mark.parametrize(
    "text",
    [
        "Message ID,Customer message,Category\n1,I have a question,Refund",
        "Date of request;Message from customer;Assigned intent\nMay;I have a question;Refund",
        "Customer messages\n\nticketText\tticket_category\nI have a question\tRefund",
        "Ticket Subject,Ticket Description,Refund\nHi,I have a question,1",
        "Text (English),Reply,tools\nI have a question,Yes?,Refund",
        "Agent message,Message,Product category,Intent\nYes?,I have a question,Shoes,Refund",
    ],
)
def test_a_longer_name_is_known_by_the_word_that_it_is_about(text):
    assert read(saved(text)) == [("I have a question", ["Refund"])]


def test_a_longer_name_is_known_in_any_kind_of_file():
    renamed = [["Customer message", "Ticket category"], *TABLE[1:]]
    assert read(workbook(Notes=[["Read me"]], Data=[["May"], *renamed])) == ROWS
    assert read([dict(zip(renamed[0], row, strict=True)) for row in renamed[1:]]) == ROWS
    alone = read_messages(saved("Customer message\nHi, a question"))
    assert [row.message for row in alone] == ["Hi, a question"]
    by_channel = read_messages(saved("Customer message,Channel\nHi,Email\nBye,Text\nYo,Email"))
    assert [row.message for row in by_channel] == ["Hi", "Bye", "Yo"]


@pytest.mark.parametrize("message", ["Message", "Body", "Customer message"])
def test_a_sheet_that_describes_the_tools_holds_no_messages(message):
    legend = [["Tool", "Description"], ["Refund", "Gives money back"]]
    assert read(workbook(Tools=legend, Data=[[message, "Tool"], *TABLE[1:]])) == ROWS


def test_a_row_whose_values_are_usual_names_is_no_header():
    text = "Customer message,Type,Category\nhi,Question,Tools\nyo,Text,Refund"
    assert [(row.message, row.tools) for row in lab.read_data(saved(text))] == [("hi", ["Tools"]), ("yo", ["Refund"])]


def test_a_longer_name_beside_columns_of_marks_is_read_as_a_usual_one_is():
    tool = "Send a copy of the invoice to the billing address"
    sheet = [[], ["Customer message ", "Refund", tool], ["hi", 1], ["yo"], ["bye", None, 1]]
    read = [(row.message, row.tools) for row in lab.read_data(workbook(Data=sheet))]
    assert read == [("hi", ["Refund"]), ("yo", []), ("bye", [tool])]


def test_a_first_message_is_not_dropped_as_a_header():
    with pytest.raises(nlt.InputError, match="Add a header"):
        read_messages(saved("I have a question\nWhere is it?"))


def test_records_may_name_their_message_differently():
    assert read([{"message": "a", "tools": []}, {"question": "b", "tools": "Refund"}]) == [("a", []), ("b", ["Refund"])]


def test_other_columns_can_be_named():
    rows = saved("text;Body;label;Route\nno;hi;no;Refund")
    assert read(rows, message_column="body", label_column="ROUTE") == [("hi", ["Refund"])]


@pytest.mark.parametrize(
    "cell",
    [
        "Refund|Order status",
        " order  STATUS ; refund;",
        "refund, order_status, Refund",
        '["Refund", "Order status"]',
        "['Refund', 'Order status']",
        "[Refund, Order status]",
    ],
)
def test_labels_are_read_in_any_case_and_with_any_separator(cell):
    assert read(saved(table([TABLE[0], ["hi", cell]]))) == [("hi", ["Refund", "Order status"])]


@pytest.mark.parametrize("labels", ['""', '"none"', '"No tool"', '"[]"', "[]", "null", "NaN"])
def test_a_row_can_need_no_tool(labels):
    assert read(saved(f'{{"message": "hi", "tools": {labels}}}', "rows.jsonl")) == [("hi", [])]


@pytest.mark.parametrize("header", ["text,Label 1,Label 2", "text,intent,intent_2"])
def test_numbered_label_columns_are_joined(header):
    rows = saved(f"{header}\na,Refund,Order status\nb,Refund,\nc,,")
    assert read(rows) == [("a", ["Refund", "Order status"]), ("b", ["Refund"]), ("c", [])]


def test_each_tool_can_have_a_column():
    rows = saved("id,text,refund,ORDER STATUS,notes\n1,a,1,0,odd\n2,b, Yes,TRUE,\n3,c,,x,\n4,d,no,false,")
    assert read(rows) == [("a", ["Refund"]), ("b", NAMES[:2]), ("c", ["Order status"]), ("d", [])]


def test_a_tools_column_without_marks_gets_a_warning():
    with pytest.warns(UserWarning, match="no row marks the column 'Order status'"):
        assert read(saved("text,Refund,Order status\na,1,ja\nb,0,nein")) == [("a", ["Refund"]), ("b", [])]


def test_history_calls_and_group_are_read_from_cells():
    history, calls = [{"role": "user", "content": "Hi"}], [{"name": "refund", "arguments": {"id": "007"}}]
    cells = [["message", "History", "calls", "group"], ["yes", json.dumps(history), json.dumps(calls), "7"]]
    (row,) = rows_for(TASK, saved(table(cells)))
    assert (write_turns(row.history), row.tools, row.calls, row.group) == (
        history,
        ("Refund",),
        (("Refund", {"id": "007"}),),
        "7",
    )


def test_the_same_message_with_different_labels_gets_a_warning():
    with pytest.warns(UserWarning, match=r"row 4: 'HI  there' has different labels .* at row 2"):
        assert len(read(saved("message,tools\nhi there,Refund\nbye,\nHI  there,"))) == 3


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "May\nmessage,tools\nhi,\nyo,Refnd", "a.csv, row 4: the label 'Refnd' is no tool. .* 'Refund'"),
        ("a.csv", "words,tools\nhi,Refund", "--message-column"),
        ("a.csv", "Customer message,Agent message,tools\nhi,yo,", "'Customer message' and 'Agent message' could each"),
        ("a.csv", "text,True intent,Predicted intent\nhi,,", "could each hold the labels. .* --label-column"),
        ("a.csv", "Words,Route\nhi,Refund\na question,Power tools", r"found \['Words', 'Route'\]"),
        ("a.csv", "message,route\nhi,Refund", "--label-column"),
        ("a.csv", "message,tools,Tools\nhi,,Refund", "two columns"),
        ("a.csv", "message,tools\nhi, there,Refund", "row 2: 'Refund' is in a column with no header"),
        ("a.csv", "message,tools,\nhi,Refund,Order status", "row 2: 'Order status' is in a column with no header"),
        ("a.csv", 'message,tools\n"hi,Refund\nyo,\n"bye",', "row 2: .* Close the quote"),
        ("a.csv", 'message,tools\nyo,\n"hi,Refund', "row 3: .* Close the quote"),
        ("a.csv", "message,tools\n,Refund", "row 2: .* not empty"),
        ("a.csv", "message,Refund\na,1\nb,0\nc,maybe", "row 4, column 'Refund': 'maybe'"),
        ("a.csv", "message,tools\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", b"message,tools\ncaf\xc3\xa9,\nth\xe9,", "line 3: .* save as UTF-8"),
        ("a.csv", "message,tools\nhi,".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.jsonl", '{"message": "a", "tools": []}\n{"message": "b", tools: []}', "line 2: not valid JSON"),
        ("a.jsonl", '{"message": "a", "tools": []}\n{"message": "b"}', "line 2: it has no labels"),
        ("a.jsonl", '{"message": NaN, "tools": ["Refund"]}', "message: is missing"),
        ("a.jsonl", '{"message": "a", "tools": ["Refund"], "tools": []}', "'tools' appears twice"),
        pytest.param("a.jsonl", "{}" + " " * 1_000_000 + "x\n{}", "not valid JSON", id="spaces"),
        pytest.param("a.json", "[" * 100_000, "nests deeper", id="deep"),
        ("a.xlsx", "message,tools", "Save it again"),
        ("a.xls", "", r"Save it as \.xlsx"),
        ("a.parquet", "message,tools", "cannot be read as a dataset"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused_with_the_place(name, content, said):
    with pytest.raises(nlt.InputError, match=said):
        read(saved(content, name))


def test_rows_past_the_limit_are_refused_without_reading_on(monkeypatch):
    monkeypatch.setattr(limits, "ROWS", 4)
    assert read(OBJECTS) == ROWS
    with pytest.raises(nlt.InputError, match="over 4 rows"):
        read(itertools.cycle(OBJECTS))


@pytest.mark.parametrize("line", ['"Note\n{0}",Refund\n', '{{"message": "Note {0}", "tools": ["Refund"]}}\n'])
def test_the_work_of_reading_grows_in_step_with_the_rows(line):
    def calls(count):
        name = saved("message,tools\n" * (line[0] != "{") + "".join(map(line.format, range(count))))
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert len(read(name)) == count
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(800) < 4.1 * calls(200)


def test_two_files_for_one_split_are_refused():
    saved("", "task.yaml"), saved("", "Train.CSV"), saved("", "train.bak")
    assert (data_beside(".", "train"), data_beside(".", "test")) == (Path("Train.CSV"), None)
    saved("", "train.jsonl")
    with pytest.raises(nlt.InputError, match="Keep one"):
        data_beside(".", "train")
