"""Rasa's nlu.yml as records."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nlt_dspy.errors import InputError
from nlt_dspy.files import read_text, read_yaml
from nlt_dspy.lab.data.records import Record

SUFFIXES = (".yml", ".yaml")
_COMMENT = re.compile(r"^ *#.*", re.M)
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{[^\[\]]*\}\])")


def is_rasa(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and bool(re.search(r"^nlu\s*:", read_text(path), re.M | re.I))


def from_rasa(path: Path) -> Iterator[Record]:
    """Synonyms, patterns and lookup tables are passed over. `a+b` is Rasa's way to write two intents."""
    if not isinstance(blocks := _keys(read_yaml(path)).get("nlu"), list):
        raise InputError(f"{path}: a YAML file of rows must be Rasa's nlu.yml, with a list of intents under `nlu`.")
    for block in map(_keys, blocks):
        if (intent := block.get("intent")) is None:
            continue
        given = block.get("examples") or []
        examples = (
            given if isinstance(given, list) else re.findall(r"^ *+(?:- *)?+(\S.*)", _COMMENT.sub("", str(given)), re.M)
        )
        for number, example in enumerate(examples, 1):
            text = _ENTITY.sub(r"\1", str(_keys(example).get("text", example)))
            yield Record(f"{path}, {intent} example {number}", {"message": text, "intent": str(intent).split("+")})


def _keys(value: Any) -> dict[str, Any]:
    return {str(key).lower(): own for key, own in value.items()} if isinstance(value, dict) else {}
