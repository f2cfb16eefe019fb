"""Replacing card numbers, keys, passwords and contact details in users' text with stand-ins of the same shape.

A stand-in takes only its shape from the secret, so nothing can be worked back from it. It is never replaced again.
"""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, TypeVar

T = TypeVar("T")
Span = tuple[int, int]

_PREFIXES = (
    r"sk-(?:proj-|svcacct-|admin-|ant-[a-z]+\d\d-|or-v1-)?|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-"
    r"|xox[a-z]-|xapp-|hf_|gsk_|xai-|pplx-|r8_|npm_|pypi-|dapi|dop_v1_|shp(?:at|ss|ca)_|SG\.|ya29\.|GOCSPX-|AIza"
)
_PASSWORD = r"pass(?:word|wort|wd|phrase|code)|pwd|contraseña|mot de passe|senha"
_KEY = r"(?:api|access|secret|private|license|auth)[ _-]?key|secret|token|credentials?|authorization"
_CODE = r"cvv2?|cvc2?|security[ _]code|pin(?:[ _]?code)?"
_QUOTES = "\"'`“”„‘’«»"
_IS = rf"""["']?(?:\s{{1,3}}(?:(?:is|was|to|ist|est|es)\b|[-–—](?=\s?[{_QUOTES}])))?[\s:={_QUOTES}]{{1,6}}"""
# The first group of each is the secret. A prefix stays, since it tells the kind of key.
_PATTERNS = [
    re.compile(rf"(?<![A-Za-z0-9])(?:{_PREFIXES})(?=[\w-]{{0,99}}[\dA-Z])([\w-]{{16,}}(?:\.[\w-]{{16,}})*)", re.ASCII),
    re.compile(r"\bA[KS]IA([A-Z0-9]{16})\b"),
    re.compile(r"(?<![\w-])eyJ([\w-]{8,}\.[\w-]{8,}\.[\w-]*)", re.ASCII),
    re.compile(r"PRIVATE KEY(?: BLOCK)?-----((?:[A-Za-z0-9+/=\s\\:,]|-(?!-)){32,})"),
    re.compile(r"://[^/\s:@]{0,99}:([^/\s@]{4,200})@"),
    re.compile(r"hooks\.slack\.com/services/([\w/]{20,})"),
    re.compile(r"(?<![\d-])(\d{3}-\d\d-\d{4})(?![\d-])"),  # A US social security number.
    re.compile(rf"(?<![a-z])(?:{_CODE}){_IS}(\d{{3,8}})\b", re.I),
    # After such a word, only what has a digit or a sign is taken: "my password is wrong" holds no secret.
    re.compile(
        rf"""(?:{_PASSWORD}){_IS}(?=[^\s"']{{0,40}}(?:[\d@#$%^*+]|!\w))"""
        rf"""([^\s"'`]{{5,200}}[^\s{_QUOTES}.,;?)}}])""",
        re.I,
    ),
    re.compile(rf"(?:{_KEY}|\bkey|bearer|basic){_IS}(?=[\w+/.~-]{{0,40}}\d)([\w+/.~-]{{15,}}\w)", re.I | re.ASCII),
]
# It may as well be a commit or an order, so it is a secret only near a word for a key.
_OPAQUE = re.compile(
    r"(?<![A-Za-z0-9])(?=(?:[A-Za-z/+-]{0,30}\d){2})(?=[\w/+-]{0,40}[A-Za-z])"
    r"(?:(?!(?:\w{0,40}/){4})[A-Za-z0-9/+]{40}"  # As AWS writes one. With more slashes, it is a path.
    r"|[A-Za-z0-9]{20,}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})(?![A-Za-z0-9])",
    re.ASCII,
)
_ABOUT_A_KEY = re.compile(
    rf"(?<![a-z])(?:{_KEY}|keys?|bearer|clé|clave|chave|chiave)(?![a-z])|schlüssel|ключ|密钥|キー|\bA[KS]IA\w{{16}}",
    re.I,
)
_NEAR_CHARS = 50
_SECRET_FIELDS = [
    (re.compile(rf"(?:{_PASSWORD})$", re.I), re.compile(r".{4,}")),
    (re.compile(rf"(?:{_KEY})$", re.I), re.compile(r"(?=.*\d)\S{8,}")),
    (re.compile(r"key$", re.I), _OPAQUE),
    (re.compile(rf"(?<![a-z])(?:{_CODE})$", re.I), re.compile(r"\d{3,8}")),
]
# A slash is part of one only in base64 that ends with its padding. Elsewhere it divides a path.
_LONG_WORD = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{32,}+(?==)|[A-Za-z0-9+]{32,}")
_IBAN = re.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b")
# It looks ahead, since a card may begin at any group of a longer run.
_DIGIT_GROUPS = re.compile(r"(?<!\d)(?<!\b0\.)(?=(\d{4,19}+(?:[\s./_+\u2010-\u2015-]{1,3}\d{1,19}+){0,4})(?!\d))")
_CARD_LENGTHS = (16, 15, 19, 14, 13, 18, 17)  # The likeliest first, since an expiry date may follow.
_EMAIL = re.compile(r"(?<![\w.+%-])[\w.+%-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}", re.ASCII)
# A whole run of digits and separators, unless it opens with a date or is a decimal number.
_PHONE = re.compile(
    r"(?<![\d+])(?<!\d[ .:/-])(?!\d{4}[-./]\d\d[-./]\d\d\b|\d\d?[-./]\d\d?[-./]\d{4}\b|\d++\.\d++(?!\.\d))"
    r"\+?\d(?:(?:[ .-]|\)[ -]?| ?\(| - )?\d)*+"
)
_VARIANTS = 10  # So many secrets of one shape get different stand-ins.
_TELLING_CHARS = 8
_FILLS = [random.Random(variant).choices(range(30), k=61) for variant in range(_VARIANTS)]


def redacted(value: T, contacts: bool = False) -> T:
    """Text or JSON-like data. A secret gets the same stand-in wherever it occurs in the value.

    With `contacts`, email addresses and phone numbers count as secrets. A team's own prompts may rightly hold those.
    """
    found = [secret for secret in _secrets_in(value, contacts) if not _is_stand_in(secret)]
    # Secrets that end alike share a variant, so that one number, written in two ways, stays one number.
    variants = {ending: number for number, ending in enumerate(dict.fromkeys(map(_ending, found)))}
    stand_ins = {secret: _stand_in(secret, variants[_ending(secret)]) for secret in found}
    longest_first = "|".join(map(_as_pattern, sorted(stand_ins, key=len, reverse=True)))

    def replaced(text: str) -> str:
        return re.sub(longest_first, lambda match: stand_ins[match[0]], text) if found else text

    return with_texts(value, replaced)


def _ending(secret: str) -> str | int:
    plain = re.sub(r"[\W_]", "", secret).casefold()
    return int(plain[-7:]) if plain.isdecimal() else plain


def _as_pattern(secret: str) -> str:
    """A short one, such as a PIN, may be part of an innocent word or number."""
    return re.escape(secret) if len(secret) > _TELLING_CHARS else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """JSON-like data with each text changed. Keys and whole numbers count as text."""
    if isinstance(value, str):
        return change(value)
    if type(value) is int:
        return value if (text := change(str(value))) == str(value) else int(text)
    if type(value) is float and value.is_integer():  # As a spreadsheet may give a long number.
        return float(with_texts(int(value), change))
    if isinstance(value, Mapping):
        return {with_texts(key, change): with_texts(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_texts(item, change) for item in value)
    return value


def _secrets_in(value: Any, contacts: bool, field: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, contacts, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, contacts, field)
    elif isinstance(value, str) or (type(value) in (int, float) and value % 1 == 0):
        text = value if isinstance(value, str) else str(int(value))
        cards = dict(_cards(text))
        yield from (text[start:end] for start, end in cards.items())
        found = [match.span(1) for pattern in _PATTERNS for match in pattern.finditer(text)]
        found = [(start, end) for start, end in found if cards.get(start, 0) < end]  # "PIN" may precede a whole card.
        found += _apart(found, [match.span() for match in _LONG_WORD.finditer(text) if _looks_random(match[0])], text)
        found += _apart(found, [match.span() for match in _OPAQUE.finditer(text) if _is_near_a_key(match)], text)
        found += [(match.start() + 2, match.end()) for match in _IBAN.finditer(text) if _is_iban(match[0])]
        if contacts:
            found += _apart(found, [match.span() for match in _EMAIL.finditer(text)], text)
            found += _apart(found, [match.span() for match in _PHONE.finditer(text) if _is_phone(match[0])], text)
        if any(name.search(field) and shape.fullmatch(text) for name, shape in _SECRET_FIELDS):
            found.append((0, len(text)))
        # Of those that end together, the shortest has left its prefix out.
        starts = {end: start for start, end in sorted(found)}
        yield from (text[start:end] for end, start in starts.items())


def _apart(found: list[Span], more: list[Span], text: str) -> list[Span]:
    """Those that overlap nothing found so far, since a part of a stand-in would be replaced again."""
    taken = bytearray(len(text) if more else 0)
    for start, end in found if more else ():
        taken[start:end] = b"\1" * (end - start)
    return [(start, end) for start, end in more if 1 not in taken[start:end]]


def _is_near_a_key(word: re.Match[str]) -> bool:
    before, after = (max(word.start() - _NEAR_CHARS, 0), word.start()), (word.end(), word.end() + _NEAR_CHARS)
    return any(_ABOUT_A_KEY.search(word.string, *span) for span in (before, after))


def _looks_random(word: str) -> bool:
    """Unlike a long name, a key keeps changing between capitals, small letters and digits."""
    kinds = [(char.isdigit(), char.isupper()) for char in word]
    return len(set(kinds)) == 3 and sum(a != b for a, b in pairwise(kinds)) > 0.45 * len(word)


def _is_phone(text: str) -> bool:
    """With no prefix, a longer number may be a card, and a shorter one is a phone only as in 555-0132."""
    digits = sum(map(str.isdecimal, text))
    if text.startswith(("+", "00")):
        return 8 <= digits <= 15
    return 9 <= digits <= 12 or bool(re.fullmatch(r"\d{3}-\d{4}|\d\d(?: \d\d){3}", text))


def _is_iban(text: str) -> bool:
    plain = text.replace(" ", "")
    return int("".join(str(int(char, 36)) for char in plain[4:] + plain[:4])) % 97 == 1


def _stand_in(secret: str, variant: int) -> str:
    """Digits stay digits, and letters keep their case. They run from a to f, so that hexadecimal stays so."""
    fill, chars, place = _FILLS[variant % _VARIANTS], [], 0
    for char in reversed(secret):
        if char.isalnum():
            alphabet = "123456789" if char.isdigit() else "ABCDEF" if char.isupper() else "abcdef"
            char, place = alphabet[fill[place % len(fill)] % len(alphabet)], place + 1
        chars.append(char)
    return "".join(reversed(chars))


def _is_stand_in(secret: str) -> bool:
    return any(_stand_in(secret, variant) == secret for variant in range(_VARIANTS))


def _cards(text: str) -> Iterator[Span]:
    """A stand-in counts as one, so that no part of it joins the digits after it in a new card."""
    taken = 0
    for run in _DIGIT_GROUPS.finditer(text):
        parts = (run[1][: group.end()] for group in re.finditer(r"\d+", run[1]))
        by_length = {sum(map(str.isdecimal, part)): part for part in parts}
        numbers = [by_length[length] for length in _CARD_LENGTHS if length in by_length and run.start() >= taken]
        if card := next(filter(_is_stand_in, numbers), None) or next(filter(_is_card, numbers), None):
            taken = run.start() + len(card)
            yield run.start(), taken


def _is_card(number: str) -> bool:
    """By its issuer's range and Luhn's check. Japanese and Arabic keyboards, among others, type digits of their own."""
    digits = [int(char) for char in number if char.isdecimal()]
    doubled = (sum(divmod(digit * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return ([2, 2] <= digits[:2] <= [2, 7] or 3 <= digits[0] <= 6) and sum(doubled) % 10 == 0
