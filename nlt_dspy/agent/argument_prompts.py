"""What the model is told when it fills in arguments: for one tool, or for several at once."""

from collections.abc import Sequence

from dspy.adapters import Prompt

from nlt_dspy.lm.adapter import chat
from nlt_dspy.tools.listing import parameters_in_words
from nlt_dspy.tools.tool import Tool

_RULES = (
    "A value from an earlier turn holds until it is changed. Leave out optional values that were not given. "
    "Write null for a required value that was not given."
)
_FORM = (
    f"Reply with a JSON list that has one object of values for each call of this tool. {_RULES} "
    "If the user does not want this tool used, reply []."
)
# Lines, since a small model loses count of the brackets in a JSON list of calls.
_FORM_FOR_SEVERAL = (
    "There are several tools. Go through the message, and write one ACTION line for each call that it asks for, and "
    f"nothing else. Include every value that is given. {_RULES} Leave out a tool that the user does not want used."
)
_TAXI = """Tool: book_taxi: Order a taxi.
Parameters:
- destination (text, required): Where to go.
- seats (whole number, optional): How many people.
- size (one of small, large, optional): The kind of car."""
_PLANT = """Tool: water_plant: Water one plant.
Parameters:
- plant (text, required): Which plant.
- litres (number, optional): How much water."""


def _question(told: str, about: str, name: str, others: Sequence[str] = ()) -> str:
    """The tool comes last, so that the questions about one message share all before it."""
    apart = f" Those of {', '.join(others)} are listed elsewhere." if others else ""
    return f"{told}\n\n{about}\n\nList all the calls of {name}.{apart}"


# For tools without demos. Unshown, small models fill in every optional value and invent further calls.
_EXAMPLES = [
    (_question("Message: Thanks, the roses look lovely now.", _PLANT, "water_plant"), "[]"),
    (_question("Message: Can you find a cab for 3 people?", _TAXI, "book_taxi"), '[{"destination": null, "seats": 3}]'),
    (
        _question("Message: Book a table for 4, and a large taxi to the harbour.", _TAXI, "book_taxi", ["book_table"]),
        '[{"destination": "harbour", "size": "large"}]',
    ),
    (
        _question("Message: Give the fern and the cactus 0.5 litres. Then water the palm.", _PLANT, "water_plant"),
        '[{"plant": "fern", "litres": 0.5}, {"plant": "cactus", "litres": 0.5}, {"plant": "palm"}]',
    ),
]
_EXAMPLE_OF_SEVERAL = (
    f"{_TAXI}\n\n{_PLANT}\n\n"
    "Message: Give the fern and the cactus 0.5 litres, and get us a large taxi. Water the palm too.",
    'ACTION: water_plant(plant="fern", litres=0.5)\n'
    'ACTION: water_plant(plant="cactus", litres=0.5)\n'
    'ACTION: book_taxi(destination=null, size="large")\n'
    'ACTION: water_plant(plant="palm")',
)
# Shown once there are results. Without it, a small model does not look in them for a value.
_FROM_A_RESULT = (
    _question(
        "Message: Find the nearest pharmacy and get me a taxi there.\n\n"
        "Already done for this message, and not to be done again:\n"
        'Assistant called find_place(kind="pharmacy")\n'
        'Result of find_place: "The nearest is at 9 Mill Lane, open until six."',
        _TAXI,
        "book_taxi",
    ),
    '[{"destination": "9 Mill Lane"}]',
)


def for_one(
    instructions: str, tool: Tool, told: str, demos: list[tuple[str, str]], others: Sequence[str], has_results: bool
) -> Prompt:
    """`told` is the conversation, and each of the tool's own `demos` is a conversation with its reply."""
    last = [_FROM_A_RESULT] if has_results else []
    if not demos:
        return chat(f"{instructions}\n\n{_FORM}", _EXAMPLES + last, _question(told, _about(tool), tool.name, others))
    cue = f"\n\nWhich values are for {tool.name}?"  # Else a small model makes a call of every request it sees.
    shown = [(conversation + cue, reply) for conversation, reply in demos]
    return chat(f"{instructions}\n\n{_about(tool)}\n\n{_FORM}", shown + last, told + cue)


def for_several(instructions: str, tools: Sequence[Tool], told: str) -> Prompt:
    return chat(
        f"{instructions}\n\n{_FORM_FOR_SEVERAL}", [_EXAMPLE_OF_SEVERAL], "\n\n".join([*map(_about, tools), told])
    )


def _about(tool: Tool) -> str:
    parameters = "\n".join(f"- {phrase}" for phrase in parameters_in_words(tool, detailed=True))
    return f"Tool: {tool.name}: {tool.description}\nParameters:\n{parameters}"
