"""JSON and JSON lines as records."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from nlt_dspy.errors import InputError
from nlt_dspy.files import parse_json
from nlt_dspy.lab.data.columns import Columns
from nlt_dspy.lab.data.records import LINE_END, Record, from_objects, record_of

_WHOLE_LINE = re.compile(r"(\{.*\}|\[.+\])\s*,?")
_AS_ROWS = "Export the examples as a table with the columns message and tools."


def from_json(text: str, where: str) -> Iterator[Record]:
    lines = [(number, line) for number, line in enumerate(LINE_END.split(text), 1) if line.strip()]
    # The first line may be torn, so the last has a say too.
    is_lines = len(lines) > 1 and (
        _WHOLE_LINE.fullmatch(lines[0][1].strip()) or all(re.fullmatch(r'\{".*\}\s*', lines[at][1]) for at in (1, -1))
    )
    if is_lines:
        return _from_lines(lines, where)
    data = parse_json(text, where) if lines else []
    _refuse_other_formats(data, where)
    if isinstance(data, Mapping):
        tables = [cell for cell in data.values() if isinstance(cell, list) and cell and isinstance(cell[0], Mapping)]
        data = tables[0] if len(tables) == 1 and Columns().message_in(data) is None else [data]
    return from_objects(data if isinstance(data, list) else [data], where)


def _from_lines(lines: list[tuple[int, str]], where: str) -> Iterator[Record]:
    torn = []
    for number, line in lines:
        place, line = f"{where}, line {number}", line.rstrip().removesuffix(",")
        try:
            yield record_of(parse_json(line, place), place)
        except InputError:
            # A writer that knew no better may have appended the next line to the torn one.
            start = max(line.rfind('{"message"'), 0)
            if not _is_cut_short(line[: start or None]):
                raise
            torn.append(number)
            yield from _from_lines([(number, line[start:])], where) if start else ()
    if torn:
        listed = ", ".join(f"line {number}" for number in torn[:5]) + f" and {len(torn) - 5} more" * (len(torn) > 5)
        warnings.warn(f"{where}: skipped {listed}, which stops in the middle, as after a crash.", stacklevel=2)


def _is_cut_short(line: str) -> bool:
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        # A number, a word such as null, or an escape may have been cut too.
        unfinished = error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]{0,12}", line[error.pos :])
        return line.startswith("{") and bool(unfinished)
    except RecursionError:
        pass
    return False


def _refuse_other_formats(data: Any, where: str) -> None:
    first = data[0] if isinstance(data, list) and data else data
    if not isinstance(first, Mapping) or Columns().message_in(first):
        return
    if "rasa_nlu_data" in first:
        raise InputError(
            f"{where}: Rasa's old JSON format is not supported. Give its nlu.yml, which `rasa data convert nlu` writes."
        )
    if {"isTemplate", "userSays", "trainingPhrases"} & first.keys():
        raise InputError(f"{where}: Dialogflow's export format is not supported. {_AS_ROWS}")
