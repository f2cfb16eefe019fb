"""Telling values that the conversation holds from values that a model made up."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from nlt_dspy.tools.schema import alternatives, choices_in, conform, finder, has_branches, kinds_of
from nlt_dspy.tools.tool import Call, Tool

_BLANK = re.compile(r"unknown|missing|null|none|n/a|not (?:given|provided|specified)|\?+|<[\w ]*>|\[[\w ]*\]", re.I)
# Other values may rightly be reworded ("NYC", "next Friday"); these can only be copied.
_COPIED = re.compile(
    r"(?:^|[_\W])(?i:id|email|phone|sku|iban|(?:order|account|phone|tracking|card)_?number)$|[a-z]I[dD]$"
)
# Ids that a model may have to reword or look up, but that are never empty.
_OTHER_ID = re.compile(r"(?:^|[_\W])(?i:ids|[ug]uid|identifier|no)$|[a-z](?:Ids|[UG]uid|UUID|Identifier|No)$")
_FIXED_FORMAT = re.compile(r"date|time|duration|email|hostname|ipv[46]|ur[il]|uuid")
_CONTACT = re.compile("(?:email|phone|phone_?number)$", re.I)
_CODE = re.compile(
    r"""\b(\d++)['"]?\s*+(?:[=:]|(?:for|to|is|means|represents|corresponds to|stands for)\b)([^\d,;.]+)"""
)
_LONG_WORD = re.compile(r"\w{4,}")
_WORDS = re.compile(r"(?:[^\W\d]|[ '’-]){1,200}")


class Incomplete(NamedTuple):
    """A call that cannot be made until the user gives these values."""

    name: str
    missing: tuple[str, ...]


def ground(
    tool: Tool, arguments: dict[str, Any], conversation: str, borrowed: Collection[str] = ()
) -> Call | Incomplete:
    """A valid call, or the values that are missing: required ones, and those `borrowed` from a demo.

    Raises InvalidCallError for a wrong value.
    """
    if _takes_nothing(tool):  # There is only one way to call it, so what a model adds is no reason to fail.
        return Call(tool.name, {})
    said = conversation.casefold()
    given = {name: value for name, value in arguments.items() if _is_given(tool, name, value, said)}
    # Null stands in for a made-up value only in a strict tool, where it is the way to leave a value out.
    made_up = set() if tool.strict else arguments.keys() - given.keys() - tool.defaults.keys()
    given = {name: value for name, value in tool.completed(given).items() if name not in made_up}
    absent = [name for name in tool.required if name not in given]
    missing = tuple(dict.fromkeys([*absent, *(name for name in borrowed if name in given)]))
    return Incomplete(tool.name, missing) if missing else Call(tool.name, conform(tool.name, given, tool.parameters))


def _takes_nothing(tool: Tool) -> bool:
    rules = {keyword for keyword, rule in tool.parameters.items() if rule}
    is_open = tool.parameters.get("additionalProperties", False) is not False
    return not is_open and rules <= {"type", "title", "description", "$schema"}


def _is_given(tool: Tool, name: str, value: Any, said: str) -> bool:
    schema = tool.properties.get(name)
    if not isinstance(schema, dict) or isinstance(value, list | dict | bool):
        return True
    if value is not None and (_is_listed(tool, name, value) or value == tool.defaults.get(name)):
        return True
    if value in (None, "null", "None") and "null" in kinds_of(schema, tool.parameters):
        return True
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    if value is None or not text:
        return value is not None and _may_be_empty(tool, name)
    if _BLANK.fullmatch(text):
        return bool(_letters(text)) and bool(re.search(rf"(?<!\w){re.escape(text.casefold())}(?!\w)", said))
    return not _is_free_id(tool, name) or holds(said, text) or _is_code_for(text, schema, said)


def _is_code_for(text: str, schema: dict[str, Any], said: str) -> bool:
    """Whether a description such as "1 for washing, 2 for ironing" gives this id for something that was said."""
    listed = _CODE.findall(str(schema.get("description", "")).casefold())
    meanings = {code: set(_LONG_WORD.findall(meaning)) for code, meaning in listed}
    if text not in meanings:
        return False
    # What all the meanings share tells none apart. So an id that is only an example never counts.
    return any(word in said for word in meanings[text] - set.intersection(*meanings.values()))


def _is_listed(tool: Tool, name: str, value: Any) -> bool:
    choices = [one for one in choices_in(*alternatives(tool.properties.get(name), tool.parameters)) if one is not None]
    return value in choices or str(value).casefold() in (str(choice).casefold() for choice in choices)


def _is_free_id(tool: Tool, name: str) -> bool:
    """One that is limited to a list is not: a wrong choice is for validation to refuse, so that it gets a repair."""
    options = alternatives(tool.properties.get(name), tool.parameters)
    plain = [option for option in options if not {"enum", "const", "$ref", "anyOf", "oneOf", "allOf"} & option.keys()]
    has_free_branch = has_branches(options) and any(option.get("type") != "null" for option in plain)
    return bool(_COPIED.search(name)) and (has_free_branch or not choices_in(*options))


def _may_be_empty(tool: Tool, name: str) -> bool:
    """Empty text clears a note or a phone number. Where it could be no value, it says that none was given."""
    if _OTHER_ID.search(name) or (_COPIED.search(name) and (name in tool.required or not _CONTACT.search(name))):
        return False
    schema = tool.properties[name]
    return "string" in (kinds_of(schema, tool.parameters) or ["string"]) and not any(
        option.get("minLength")
        or choices_in(option)
        or _FIXED_FORMAT.search(option.get("format", ""))
        or not finder(option.get("pattern", ""))("")
        for option in alternatives(schema, tool.parameters)
    )


def holds(text: str, value: str) -> bool:
    """Case, spacing and punctuation may differ, but part of a longer word or number is another value."""
    letters = _letters(value)
    if not letters or letters not in _letters(text):
        return False
    # Only Latin letters mark a word's edge, since some scripts have no spaces.
    start = r"(?<!\d)0*" if letters[0].isdigit() else "(?<![a-z])" if letters[0].isascii() else ""
    end = r"(?!\d)" if letters[-1].isdigit() else "(?![a-z])" if letters[-1].isascii() else ""
    return bool(re.search(start + r"[\W_]*+".join(letters) + end, text.casefold()))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())


def plain_ids(tool: Tool, call: Call, typed: str) -> dict[str, str]:
    """Ids that are a word which the user typed, or any phrase. "alice" may be an id, and "latest" only describe one."""
    found = {}
    for name, value in call.arguments.items():
        is_free_id = _COPIED.search(name) and not _is_listed(tool, name, value)
        is_words = isinstance(value, str) and _WORDS.fullmatch(value)
        if is_free_id and is_words and (" " in value or holds(typed, value)):
            found[name] = value
    return found
