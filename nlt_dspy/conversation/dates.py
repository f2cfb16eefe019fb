"""Today's date, for a model that must turn "next Friday" into a value."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import date, datetime, timedelta
from typing import Any

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.errors import InputError
from nlt_dspy.tools.tool import Tool

# Not the `calendar` module's, which follow the locale.
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|_")
_ABOUT_DATES = re.compile(
    r"\b(?:date(?:s|time)?|day|weekday|month|year|deadline|due|timestamp|yyyy|iso.?8601|rfc.?3339|fecha)\b"
    r"|datum\b|日期|日付|날짜|дата|\d{4}-\d\d-\d\d"
    r'|"(?:when|since|until|check ?in|check ?out|(?:start|end) time|\w+ at)":',
    re.I,
)
_STATES_THE_DATE = re.compile(r"\b(?:today|now|current(?:ly| date| time| day)|date:)[^.\n]{0,40}\b\d{4}\b", re.I)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"(?:the )?\d\d?(?:st|nd|rd|th)?"
_USER_STATES_IT = re.compile(
    r"\b(?:today(?:['’]s date)?|the current date) is (?:[a-z]+day,? )?"
    rf"(?:(?:{_MONTH} {_DAY}|{_DAY} (?:of )?{_MONTH}),? \d{{4}}|\d{{4}}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d{{4}})",
    re.I,
)
_given: ContextVar[date | None] = ContextVar("today", default=None)


def read_date(value: Any) -> date | None:
    """From a date, a time, or either in ISO form."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value.strip())
    if value is not None and not isinstance(value, date):
        raise InputError(f"today must be a date such as 2025-03-31, but it is {value!r:.60}.")
    return value.date() if isinstance(value, datetime) else value


@contextmanager
def on_day(today: Any) -> Iterator[None]:
    """Sets today's date for the prompts that are written inside. None changes nothing."""
    token = _given.set(read_date(today) or _given.get())
    try:
        yield
    finally:
        _given.reset(token)


def current_day(system: str = "") -> date | None:
    """The date that was set, or else the machine's. A caller's system prompt that states one is not contradicted."""
    return _given.get() or (None if _STATES_THE_DATE.search(system) else date.today())


def takes_dates(tool: Tool) -> bool:
    return bool(_ABOUT_DATES.search(_WORD_BREAK.sub(" ", json.dumps(tool.parameters, ensure_ascii=False))))


def date_note(today: date | None, conversation: Conversation) -> str:
    """It follows the conversation in a prompt, so that all before it stays cached from day to day.

    Small models cannot count days, so those that the conversation names are worked out for them. A message that
    says what day it is, is not contradicted.
    """
    if today is None or _USER_STATES_IT.search(conversation.message):
        return ""
    said = " ".join(turn.content for turn in conversation.turns if turn.role != "tool").casefold()
    ahead = {"yesterday": -1, "tomorrow": 1, "the day after tomorrow": 2}
    named = {words.capitalize(): days for words, days in ahead.items() if words.removeprefix("the ") in said}
    for number, weekday in enumerate(_WEEKDAYS):
        if weekday.casefold() in said:
            named[f"The coming {weekday}"] = (number - today.weekday() - 1) % len(_WEEKDAYS) + 1
    sentences = [f"Today is {_WEEKDAYS[today.weekday()]}, {today}."]
    with suppress(OverflowError):
        sentences += [f"{words} is {today + timedelta(days)}." for words, days in named.items()]
    return "\n\n" + " ".join(sentences)
