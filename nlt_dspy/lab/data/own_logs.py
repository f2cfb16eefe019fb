"""The lines that `gateway/chat_log.py` writes, as ordinary lines of a chat log."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.chat_log import FORM, FORM_KEY, LISTS
from nlt_dspy.lab.data.columns import Record

LINE_START = f'{{"{FORM_KEY}"'
_MOST_ITEMS = 100_000  # In one list. Links can double a list with each line.

Lists = dict[str, list[Any]]


def expanded(records: Iterable[Record], where: str) -> Iterator[Record]:
    """Other records pass as they are. A line is left out if a later one continues it with the same choice of tools."""
    lists, lines, orphans = dict[str, Lists](), dict[str, Record](), []
    for record in records:
        if FORM_KEY not in record.cells:
            yield record
        elif (found := _lists_in(record, lists)) is None:
            orphans.append(record.where)
        else:
            key = str(record.cells.get("id"))
            lists[key] = found
            if found["turns"]:  # Or the request did not hold its conversation.
                cells = {"messages": found["turns"], "tools": found["catalog"], "offered": found.get("sent")}
                lines[key] = line = Record(record.where, cells | {"tool_choice": record.cells.get("tool_choice")})
                for linked in {piece[0] for piece in record.cells["turns"] if isinstance(piece, list)}:
                    if linked in lines and _continues(line.cells, lines[linked].cells):
                        del lines[linked]
    if orphans:
        warnings.warn(
            f"{orphans[0]}: skipped, with {len(orphans) - 1:,} more of {where}, since earlier lines that it refers to "
            "are gone. Keep or delete a log's files whole.",
            stacklevel=2,
        )
    yield from lines.values()


def _lists_in(record: Record, earlier: Mapping[str, Lists]) -> Lists | None:
    """None if it refers to a line that is not there."""
    if (form := record.cells[FORM_KEY]) != FORM:
        raise InputError(f"{record.where}: {FORM_KEY}: this release reads form {FORM}, not {form!r:.20}. Upgrade it.")
    found: Lists = {}
    for name in (name for name in LISTS if name != "sent" or name in record.cells):
        items, pieces = found.setdefault(name, []), record.cells.get(name)
        for piece in pieces if isinstance(pieces, list) else [None]:
            match piece:
                case [str(line), int(), int()] if line not in earlier:
                    return None
                case [str(line), int(start), int(count)] if start + count <= len(earlier[line].get(name, ())):
                    items += earlier[line].get(name, [])[start : start + count]
                case _ if isinstance(piece, str if name == "sent" else dict):
                    items.append(piece)
                case _:
                    raise InputError(f"{record.where}: {name}: it is not as nlt-dspy wrote it. Remove this line.")
            limits.at_most(len(items), _MOST_ITEMS, f"{record.where}: items in {name}", "Remove this line.")
    return found


def _continues(later: Mapping[str, Any], earlier: Mapping[str, Any]) -> bool:
    said = earlier["messages"]
    is_longer = len(later["messages"]) > len(said) and later["messages"][: len(said)] == said
    return is_longer and all(later.get(key) == earlier.get(key) for key in ("tools", "offered", "tool_choice"))
