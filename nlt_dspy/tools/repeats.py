"""When a call may be made a second time for one message.

No model is asked, since a wrong Yes would charge a card twice. What is in doubt is not repeated.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nlt_dspy.tools.tool import Call, Tool, tools_meant

_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
_TIMES = re.compile(rf"\btwice\b|\b([2-9]|10|{'|'.join(_COUNTS)}) times\b")
_AGAIN = re.compile(
    r"\b(?:again|once more|one more time|a second time)\b|\bre-(?=\w)|\bre(?=(?:run|send|test|check)\b)"
)
# A count that is followed by more says something else: "twice the amount", "twice a week".
_COUNT = re.compile(rf"(?:{_TIMES.pattern})(?:\s+(?:in a row|over|please|now|for me))*\W*$")
# A count may also tell what happened: "refund the order that I paid twice".
_TELLS_OF_THE_PAST = re.compile(
    r"\s(?:because|since|as|which|who|i|we|he|she|they|paid|sent|bought|made|taken|took|done|did|came|sold)\b"
    r"|(?<!\bthe)\s\w+[^\We]ed\b"
)
_BREAK = r"[,;:]|\b(?:and|then|but)\b"
_CONDITION = r"\b(?:(?:only )?if|unless|in case|should|otherwise|or else|on (?:failure|error))\b"
_CLAUSE_END = re.compile(rf"{_BREAK}|[!?\n]|\.(?!\w)")
# A condition governs the rest of its sentence, and perhaps the clause before it: "do it again, if it fails".
_GOVERNED = re.compile(rf"(?:^|{_BREAK}|(?<=[.!?\n]))[ ,]*{_CONDITION}(?:[^.!?\n]|\.\w)*")
_PURPOSE = re.compile(r"(?<=\bagain) (?:to (?:check|confirm|verify|see|make sure|be sure)|so that)\b.*")
_NO_ORDER = re.compile(rf"{_CONDITION}|\b(?:not|never|no|was|were|is|has|had|got|went|fails|failed)\b|n['’]t\b")
_FILLER = re.compile(
    r"\b(?:please|now|first|finally|also|just|after|afterwards|can|could|would|you|the|an?|my|our|me|it|them|that"
    r"|this|those|to|for|of)\b"
)
_READ_CHARS = 4000  # Each clause is compared with all before it, and with every tool.


def mentions_a_repeat(message: str) -> bool:
    return bool(_AGAIN.search(message.casefold()) or _TIMES.search(message.casefold()))


class Repeats:
    """The calls that were made for a message, in rounds. Those of one round ran at the same time."""

    def __init__(self, message: str, tools: Mapping[str, Tool], rounds: Iterable[Sequence[Call]]) -> None:
        rounds = list(rounds)
        meant = tools_meant((call.name for calls in rounds for call in calls), tools.values())
        self.rounds = [[call._replace(name=meant.get(call.name, call.name)) for call in calls] for calls in rounds]
        self._tools = tools
        self._orders = _repeats_ordered(message[:_READ_CHARS].casefold(), tools)

    def was_made(self, call: Call) -> bool:
        return any(self._is_same(call, other) for calls in self.rounds for other in calls)

    def allows(self, call: Call, beside: Iterable[Call] = ()) -> bool:
        """`beside` are the calls that are already planned for the same round."""
        others = [*beside, *(other for calls in self._counted(call.name) for other in calls)]
        made = sum(self._is_same(call, other) for other in others)
        # "Charge Ann, charge Bob, and charge Bob again" orders no second charge of Ann.
        of_others = {word for other in others if other.name == call.name for word in _value_words(other)}
        of_others -= _value_words(call)
        return made <= sum(of_others.isdisjoint(order) for name, order in self._orders if name == call.name)

    def unasked_rounds(self, name: str) -> int:
        """How often this tool was called, with any arguments, apart from the repeats that are allowed."""
        made = sum(any(call.name == name for call in calls) for calls in self._counted(name))
        return made and made - sum(ordered == name for ordered, _ in self._orders)

    def _counted(self, name: str) -> list[list[Call]]:
        """What a read-only tool found before or during a change is out of date."""
        reading = {tool.name for tool in self._tools.values() if tool.read_only}
        changes = [place for place, calls in enumerate(self.rounds, 1) if {call.name for call in calls} - reading]
        return self.rounds[max(changes, default=0) :] if name in reading else self.rounds

    def _is_same(self, call: Call, other: Call) -> bool:
        return call.name == other.name and self._values(call) == self._values(other)

    def _values(self, call: Call) -> Any:
        """To leave a value out, to write null and to write its default all make the same call."""
        defaults = self._tools[call.name].defaults
        given = {name: value for name, value in call.arguments.items() if value not in (None, defaults.get(name))}
        return json.loads(json.dumps(given, default=str))


def _repeats_ordered(message: str, tools: Mapping[str, Tool]) -> list[tuple[str, list[str]]]:
    """The tool and the words of each repeat that the message orders: "roll it twice", "run them again"."""
    if not mentions_a_repeat(message):
        return []
    wording = {name: (_words(name), _words(tool.description)) for name, tool in tools.items()}
    orders, earlier = [], list[list[str]]()
    for part in _CLAUSE_END.split(_GOVERNED.sub(" if", message)):
        clause = _PURPOSE.sub("", part.strip())
        words = _words(_TIMES.sub(" ", _AGAIN.sub(" ", clause)))
        if _NO_ORDER.search(clause) or not words:
            earlier = [other for other in earlier if other[:1] != words[:1]]  # A later "it" may mean this clause.
            continue
        # The nearest clause that this one says again, perhaps with a pronoun: the same verb, and no new word.
        first = next((other for other in reversed(earlier) if other[0] == words[0] and set(words) <= set(other)), None)
        earlier.append(order := first or words)
        if (count := _COUNT.search(clause)) and not _TELLS_OF_THE_PAST.search(clause):
            name, times = _tool_for(order, wording), count[1] or "two"
            if name and any(text[:1] == words[:1] for text in wording[name]):  # The clause begins with its verb.
                orders += [(name, order)] * (int(_COUNTS.get(times, times)) - 1)
        elif first and _AGAIN.search(clause) and (name := _tool_for(first, wording)):
            orders.append((name, order))
    return orders


def _tool_for(words: list[str], wording: Mapping[str, Sequence[list[str]]]) -> str | None:
    """The one tool whose name, and then whose description, has the most of these words."""
    fits = {name: [len(set(words).intersection(text)) for text in texts] for name, texts in wording.items()}
    best = max(fits.values(), default=[])
    found = [name for name, fit in fits.items() if fit == best]
    return found[0] if len(found) == 1 and any(best) else None


def _value_words(call: Call) -> set[str]:
    return set(_words(" ".join(map(str, call.arguments.values()))))


def _words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text).casefold()
    return [word.removesuffix("s") for word in re.findall(r"\w+", _FILLER.sub(" ", spaced))]
