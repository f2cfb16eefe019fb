import json
from datetime import date

import pytest
from support.scripted import prompt_of, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.agent import demos
from nlt_dspy.conversation.dates import current_day, on_day, takes_dates
from nlt_dspy.program.row import Row
from nlt_dspy.tools.listing import parameters_in_words


def tool(name="book", **properties):
    return nlt.Tool(name=name, description="Book a room.", parameters={"type": "object", "properties": properties})


BOOK = tool(night={"type": "string", "format": "date"})


def prompts(message, catalog=BOOK, style="names", **given):
    """What the model was sent for the selection, and then for the arguments."""
    sent = []

    def reply(request):
        sent.append(request)
        if request.system.startswith("You choose tools"):
            return "ACTION: book()" if style == "action" else "Tools: book"
        return "[{}]"

    agent = nlt.Agent(nlt.Selector([catalog], lm=scripted_lm(reply), style=style), {"book": lambda **_: "ok"})
    list(agent.stream(message, **given))
    return sent


def test_the_date_changes_only_the_end_of_the_arguments_prompt():
    (choice, first, *_), (_, second, *_) = (
        prompts("A room from tomorrow until Friday", today=day) for day in ("2019-03-01", date(2019, 12, 31))
    )
    assert (first.system, first.messages[:-1]) == (second.system, second.messages[:-1])
    assert "Today is Friday, 2019-03-01. Tomorrow is 2019-03-02. The coming Friday is 2019-03-08." in prompt_of(first)
    assert "Tomorrow is 2020-01-01. The coming Friday is 2020-01-03." in prompt_of(second)
    assert "Today is" not in prompt_of(choice)


def test_a_style_that_writes_calls_is_told_the_date_and_keeps_its_prompt_hash():
    assert "Today is Friday, 2019-03-01." in prompt_of(prompts("A room", style="action", today="2019-03-01")[0])
    choice = nlt.Selector([BOOK], lm=scripted_lm(lambda _: ""), style="action").choice
    with on_day("2001-01-01"):
        earlier = choice.prompt.hash
    assert choice.prompt.hash == earlier


def test_the_date_is_the_machines_unless_it_is_set_or_a_system_prompt_states_it():
    assert current_day("You sell shoes since 1990.") == date.today()
    assert current_day("The current time is 2024-05-15 15:00:00 EST.") is None
    assert "Today is" not in prompt_of(prompts("A room", tool(guest={"type": "string"}))[1])
    with pytest.raises(nlt.InputError, match="today must be a date"):
        prompts("A room", today="03/01/19")


@pytest.mark.parametrize(
    ("message", "is_told"),
    [
        ("Today is 25 April 2023. A room, please", False),
        ("A room. today is Tuesday April 25th, 2023", False),
        ("Today's date is 2023-04-25.", False),
        ("A room now, for 25 April 2023", True),
        ("The balance due today is 2000 dollars.", True),
        ("All I need today is a room until 3 May 2027", True),
    ],
)
def test_a_message_that_says_what_day_it_is_is_not_contradicted(message, is_told):
    assert ("Today is Friday" in prompt_of(prompts(message, today="2019-03-01")[1])) == is_told


@pytest.mark.parametrize("name", ["checkInDate", "due_date", "created_at", "when", "Abreisedatum"])
def test_a_parameter_is_known_for_a_date_by_its_name(name):
    assert takes_dates(tool(**{name: {"type": "string"}}))
    assert not takes_dates(tool(update={"type": "string", "description": "The candidate to validate."}))


def test_rows_and_log_lines_carry_their_date():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    given = [{"messages": turns, "today": "2019-03-01"}, {"message": "Hey", "tools": [], "today": "2020-05-06 10:00"}]
    assert [row.today for row in lab.read_data(given)] == ["2019-03-01", "2020-05-06"]
    for wrong in given:
        with pytest.raises(nlt.InputError, match=r"data.*today must be a date"):
            lab.read_data([wrong | {"today": "soon"}])


def test_formats_bounds_defaults_and_nested_descriptions_are_shown():
    guest = {"properties": {"age": {"type": "integer", "minimum": 0, "description": "In years."}}}
    listed = tool(
        night={"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}], "default": None},
        room={"type": "string", "pattern": "^[A-Z]{2}$", "default": "AA"},
        guests={"type": "array", "items": guest, "maxItems": 4},
    )
    assert parameters_in_words(listed, detailed=True) == [
        "night (text, as date YYYY-MM-DD, optional)",
        'room (text, matching ^[A-Z]{2}$, default "AA", optional)',
        "guests (list of object with age (whole number, at least 0, optional): In years., at most 4 items, optional)",
    ]


def booking(message, history=(), name="book"):
    return Row(message=message, history=history, calls=[{"name": name, "arguments": {"night": "Easter"}}])


def test_a_demo_whose_value_was_cut_from_it_gives_way():
    talk = [{"role": role, "content": "And so on. " * 20} for role in ("assistant", "user") * 5]
    rows = [booking("Book it", [{"role": "user", "content": "At Easter"}, *talk]), booking("Book for Easter", talk)]
    assert [demo.message for demo in demos.demos_from(rows, [BOOK])] == ["Book for Easter"]


def test_the_kept_demos_are_bounded_and_shared_among_the_tools():
    tools = [tool(f"book{number}", night={}) for number in range(40)]
    rows = [booking(f"Easter {own.name} {n} " + "x" * 900, name=own.name) for own in tools for n in range(30)]
    kept = demos.demos_from(rows, tools)
    assert {demo.calls[0].name for demo in kept} == {own.name for own in tools}
    assert sum(len(json.dumps(demo.model_dump(exclude_defaults=True))) for demo in kept) <= demos.KEPT_CHARS
    assert len(demos.demos_from(rows, tools[:1])) == demos.KEPT_FOR_A_TOOL
