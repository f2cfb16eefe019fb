"""When a call may be made a second time for one message.

No model is asked, since a wrong Yes would charge a card twice. What is in doubt is not repeated.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from nlt_dspy.tools.tool import Call, Tool

_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
_TIMES = re.compile(rf"\btwice\b|\b([2-9]|10|{'|'.join(_COUNTS)}) times\b")
_AGAIN = re.compile(
    r"\b(?:again|once more|one more time|a second time)\b|\bre-(?=\w)|\bre(?=(?:run|send|test|check)\b)"
)
# A count that is followed by more says something else: "twice the amount", "twice a week".
_ENDS_A_COUNT = re.compile(r"(?:\s+(?:in a row|over|please|now|for me))*\W*")
# A count may also tell what happened: "refund the order that I paid twice".
_TELLS_OF_THE_PAST = re.compile(
    r"\s(?:because|since|as|which|who|i|we|he|she|they|paid|sent|bought|made|taken|took|done|did|came|sold)\b"
    r"|(?<!\bthe)\s\w+[^\We]ed\b"
)
_PURPOSE = re.compile(r"(?<=\bagain) (?:to (?:check|confirm|verify|see|make sure|be sure)|so that)\b.*")
_SENTENCE_END = re.compile(r"[!?\n]|\.(?!\w)")
_BREAK = re.compile(r"[,;:]|\b(?:and|then|but)\b")
_CONDITION = re.compile(r"\b(?:(?:only )?if|unless|in case|should|otherwise|or else|on (?:failure|error))\b")
_STATEMENT = re.compile(r"\b(?:not|never|no|was|were|is|has|had|got|went|fails|failed)\b|n['’]t\b")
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
        self._message, self._tools = message[:_READ_CHARS].casefold(), tools
        self._rounds = [list(calls) for calls in rounds]

    def add(self, calls: Sequence[Call]) -> None:
        self._rounds.append(list(calls))

    def was_made(self, call: Call) -> bool:
        return any(self._is_same(call, other) for calls in self._rounds for other in calls)

    def allows(self, call: Call, beside: Iterable[Call] = ()) -> bool:
        """`beside` are the calls that are already planned for the same round."""
        others = [*beside, *(other for calls in self._counted(call.name) for other in calls)]
        made = sum(self._is_same(call, other) for other in others)
        if not made:
            return True
        # "Charge Ann, charge Bob, and charge Bob again" orders no second charge of Ann.
        of_others = {word for other in others if other.name == call.name for word in _value_words(other)}
        of_others -= _value_words(call)
        return made <= sum(of_others.isdisjoint(order) for order in self._orders[call.name])

    def unasked_rounds(self, name: str) -> int:
        """How often this tool was called, with any arguments, apart from the repeats that are allowed."""
        made = sum(any(call.name == name for call in calls) for calls in self._counted(name))
        return made and made - len(self._orders[name])

    def _counted(self, name: str) -> list[list[Call]]:
        """What a read-only tool found before or during a change is out of date."""
        if not self._is_read_only(name):
            return self._rounds
        changes = [n for n, calls in enumerate(self._rounds, 1) if not all(self._is_read_only(c.name) for c in calls)]
        return self._rounds[max(changes, default=0) :]

    def _is_read_only(self, name: str) -> bool:
        return name in self._tools and self._tools[name].read_only

    def _is_same(self, call: Call, other: Call) -> bool:
        return call.name == other.name and self._values(call) == self._values(other)

    def _values(self, call: Call) -> Any:
        """To leave a value out, to write null and to write its default all make the same call."""
        defaults = self._tools[call.name].defaults
        given = {name: value for name, value in call.arguments.items() if value not in (None, defaults.get(name))}
        return json.loads(json.dumps(given, default=str))

    @cached_property
    def _orders(self) -> defaultdict[str, list[list[str]]]:
        """For each tool, the words of each repeat that the message orders: "roll it twice", "run them again"."""
        orders, earlier = defaultdict[str, list[list[str]]](list), list[list[str]]()
        for clause in _plain_orders(self._message):
            if not (words := _words(_TIMES.sub(" ", _AGAIN.sub(" ", clause)))):
                continue
            first = _first_order(words, earlier)
            order = first or words
            if count := _count_in(clause):
                name = self._tool_for(order)
                if name and words[0] in _verbs(self._tools[name]):
                    orders[name] += [order] * (count - 1)
            elif first and _AGAIN.search(clause) and (name := self._tool_for(first)):
                orders[name].append(order)
            earlier.append(order)
        return orders

    def _tool_for(self, words: list[str]) -> str | None:
        """The one tool whose name, and then whose description, has the most of these words."""
        fits = {
            name: (len(named & set(words)), len(about & set(words))) for name, (named, about) in self._wording.items()
        }
        best = max(fits.values())
        found = [name for name, fit in fits.items() if fit == best]
        return found[0] if len(found) == 1 and any(best) else None

    @cached_property
    def _wording(self) -> dict[str, tuple[set[str], set[str]]]:
        return {name: (set(_words(name)), set(_words(tool.description))) for name, tool in self._tools.items()}


def _plain_orders(message: str) -> Iterator[str]:
    """The clauses that are no statement, and that no condition governs."""
    for sentence in _SENTENCE_END.split(message):
        clauses = [_PURPOSE.sub("", clause.strip()) for clause in _BREAK.split(sentence) if clause.strip()]
        # A condition governs the rest of its sentence, and perhaps the clause before it: "do it again, if it fails".
        condition = next((place for place, clause in enumerate(clauses) if _CONDITION.match(clause)), None)
        if condition is not None:
            clauses = clauses[:condition]
            if clauses and mentions_a_repeat(clauses[-1]):
                clauses.pop()
        yield from (clause for clause in clauses if not (_CONDITION.search(clause) or _STATEMENT.search(clause)))


def _count_in(clause: str) -> int | None:
    """How many times the clause says to do something."""
    times = _TIMES.search(clause)
    if not times or not _ENDS_A_COUNT.fullmatch(clause, times.end()) or _TELLS_OF_THE_PAST.search(clause):
        return None
    count = times[1] or "two"
    return _COUNTS.get(count) or int(count)


def _value_words(call: Call) -> set[str]:
    return set(_words(" ".join(map(str, call.arguments.values()))))


def _first_order(words: list[str], earlier: list[list[str]]) -> list[str] | None:
    """The nearest earlier clause that this one says again, perhaps with a pronoun: same verb, and no new word."""
    return next((other for other in reversed(earlier) if other[0] == words[0] and set(words) <= set(other)), None)


def _verbs(tool: Tool) -> list[str]:
    return _words(tool.name)[:1] + _words(tool.description)[:1]


def _words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text).casefold()
    return [word.removesuffix("s") for word in re.findall(r"\w+", _FILLER.sub(" ", spaced))]
