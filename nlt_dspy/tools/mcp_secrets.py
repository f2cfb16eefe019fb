"""Which values in a server's settings are secrets, and the forms in which a server may repeat them."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

T = TypeVar("T")
_SECRET_NAME = re.compile(r"key|token|secret|passw|pwd|auth|credential|cookie|bearer|\bpat\b|_pat\b|_pass\b", re.I)
_URL_SECRET = re.compile(r"://(?:[^/@\s:]*:)?([^/\s]+)@|[?&][^=&\s]+=([^&#\s]{8,})|(?<!/)/([\w=-]{20,})")
_WHOLE_PAIR = re.compile(r"([\w-]+)[=:](?!//)\s*(.*)", re.S)
# A name and a value inside JSON, a connection string or a cookie. It looks ahead, since a value may hold another pair.
_INNER_PAIR = re.compile(r"""(?<![\w-])(?=([\w-]+)["']?\s*[=:](?!//)\s*["']?([^"';,&}\n]+))""")
_SHORTEST_SECRET = 4
_SHORTEST_UNNAMED_SECRET = 12


class Secrets:
    """Those of one server. An OAuth token is added when it is first sent."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms: list[str] = []
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets for form in _forms(secret.strip()) if len(form) >= _SHORTEST_SECRET}
        self._forms = sorted({*self._forms, *forms}, key=len, reverse=True)  # One may hold another.

    def hide(self, value: T, spared: Collection[str] = ("type",)) -> T:
        """Text, or JSON data but for what stands under the `spared` keys. One that holds an object is not spared."""
        hidden: Any = value
        if isinstance(value, dict):
            kept = {key: item for key, item in value.items() if key in spared and not isinstance(item, dict)}
            hidden = {key: self.hide(item, spared) for key, item in value.items()} | kept
        elif isinstance(value, list):
            hidden = [self.hide(item, spared) for item in value]
        elif isinstance(value, str):
            for form in self._forms:
                hidden = hidden.replace(form, "[hidden]")
        return hidden


def secrets_in(
    url: str, args: Sequence[str], settings: Sequence[tuple[str, str]], variables: Mapping[str, str]
) -> set[str]:
    """`settings` are the environment and the headers."""
    texts = [url, *args, *(value for _, value in settings)]
    pairs = [(flag, value) for flag, value in pairwise(args) if flag.startswith("-")]
    pairs += [(match[1], match[2]) for arg in args if (match := _WHOLE_PAIR.match(arg))]
    pairs += [pair for text in texts for pair in _INNER_PAIR.findall(text)]
    found = {value for name, value in [*pairs, *variables.items()] if _is_named_secret(name)}
    found |= {value for name, value in settings if _is_named_secret(name) or _may_be_secret(value)}
    found |= {part for text in texts if "://" in text for parts in _URL_SECRET.findall(text) for part in parts}
    return found


def _is_named_secret(name: str) -> bool:
    return name != "PWD" and bool(_SECRET_NAME.search(name))  # That one is the shell's folder.


def _may_be_secret(value: str) -> bool:
    """Hiding every value would garble errors, which often name a folder or a region."""
    is_place = "://" in value or Path(value).is_absolute()
    return len(value) >= _SHORTEST_UNNAMED_SECRET and not is_place


def _forms(secret: str) -> Iterator[str]:
    if secret.lower().startswith(("bearer ", "basic ")):
        secret = secret.partition(" ")[2]
    yield from (secret, unquote(secret), quote(secret, safe="", errors="replace"), json.dumps(secret)[1:-1])
    # A server's stderr is read a line at a time, and a private key has many.
    yield from (line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_UNNAMED_SECRET)
