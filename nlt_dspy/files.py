"""Reading users' files as text, JSON and YAML, and writing ours atomically."""

import json
import os
import re
import stat
import tempfile
import uuid
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from nlt_dspy import limits
from nlt_dspy.errors import InputError

OWNER_ONLY = 0o600
# Unicode and the code pages of Windows, each with the least confidence at which the detector is believed. Set by hand:
# a few accents fit several pages, and three lines of Italian passed for Cyrillic at 0.17.
_ENCODINGS = {
    **dict.fromkeys(("utf-8", "utf-8-sig", "utf-16", "cp1252"), 0.0),
    **dict.fromkeys(("cp1250", "cp1254", "cp1257", "cp1258"), 0.1),
    **dict.fromkeys(("cp874", "cp932", "gb18030", "cp949", "big5hkscs", "cp1251", "cp1253", "cp1255", "cp1256"), 0.2),
}
_TIE = 0.95  # A page with this share of the best confidence is as likely.
_COMMENTED_CHARS = 200_000  # The parser for JSON with comments is slow.
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_NOT_PLAIN_JSON = re.compile(r"/[/*]|,\s*+[\]}]")
_CUT_AT_HASH = re.compile(r" +#[^\s#].{0,20}")
_SURELY_UTF8 = re.compile(rb"[\xc2\xc3\xe2-\xf4]|[\x80-\xff]{4}")  # "ß…" in Windows-1252 is valid UTF-8 by chance.
_TORN_LETTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}$", re.M)  # No whole line of JSON ends in one.
_FENCED = re.compile(r"\s*```\w*(\r?\n.*\n)```\s*", re.DOTALL)  # As copied from a chat or a README.


def read_bytes(path: Path, limit: int = limits.FILE_BYTES) -> bytes:
    try:
        limits.at_most(path.stat().st_size, limit, f"{path}: size in bytes", "Use a smaller file.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def decode(data: bytes, where: str) -> str:
    import chardet

    # Lines of plain ASCII say nothing of an encoding, and would outweigh those that do.
    lines = {number: line for number, line in enumerate(data.splitlines(), 1) if not line.isascii()}
    sample = b"\n".join(lines.values())
    found, *others = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"  # It names none for text that holds control characters.
    # A doubt does no harm where the rival page reads the same, as they do "José".
    rivals = [other["encoding"] for other in others if other["confidence"] >= _TIE * found["confidence"]]
    if found["confidence"] < _ENCODINGS[encoding]:
        rivals.append("cp1252")
    if is_code_page := not encoding.startswith("utf"):
        _refuse_mixed(lines, where)
    with suppress(UnicodeDecodeError):
        text = data.decode(encoding)
        if "\0" not in text and all(text == data.decode(rival) for rival in rivals if rival):
            if is_code_page:
                warnings.warn(f"{where}: read as {encoding}. If letters come out wrong, save as UTF-8.", stacklevel=2)
            return text
    raise InputError(f'{where}: its encoding cannot be told, or it holds a NUL. Save it as UTF-8 (Excel: "CSV UTF-8").')


def _refuse_mixed(lines: dict[int, bytes], where: str) -> None:
    others = {number for number, line in lines.items() if line.decode("utf-8", "ignore").encode() != line}
    if others and any(_SURELY_UTF8.search(lines[number]) for number in lines.keys() - others):
        raise InputError(f"{where}, line {min(others)}: it is not UTF-8, as others are. Retype it, and save as UTF-8.")


def read_text(path: Path, limit: int = limits.FILE_BYTES) -> str:
    data = read_bytes(path, limit)
    text = decode(_TORN_LETTER.sub(b"", data) if data.startswith(b'{"') else data, str(path))
    return fenced[1] if (fenced := _FENCED.fullmatch(text)) else text


def parse_json(text: str | bytes, where: str, loads: Callable[..., Any] = json.loads) -> Any:
    try:
        return loads(text, object_pairs_hook=_distinct_keys)
    except KeyError as error:
        raise InputError(f"{where}: the key {error} appears twice. Keep one.") from None
    except RecursionError:
        raise InputError(f"{where}: nests deeper than {limits.NESTING} levels. Flatten it.") from None
    except ValueError as error:
        fix = "Correct it there, or restore the file if it was cut short."
        if getattr(error, "msg", "") == "Extra data" or str(text[:200]).lstrip()[:1] not in "{[/b":
            fix = "It holds text of another kind, or several JSON values. One JSON value is needed here."
        raise InputError(f"{where}: not valid JSON ({str(error).replace('<string>:', 'line ')}). {fix}") from None


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


def read_json(path: Path, limit: int = limits.FILE_BYTES) -> Any:
    """A file that a person may have typed, so it may hold comments and trailing commas."""
    text = read_text(path, limit)
    if len(text) <= _COMMENTED_CHARS and _NOT_PLAIN_JSON.search(_STRING.sub('""', text)):
        import json5

        return parse_json(text, str(path), json5.loads)
    return parse_json(text, str(path))


class _Loader(yaml.SafeLoader):
    """Reads only JSON's spellings as non-text, so that `No`, `on` and `007` stay names."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, text: str, where: str) -> None:
        super().__init__(text)
        self._text, self._where = text, where
        self._depth = self._nodes = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        before, is_alias = self._nodes, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > limits.NESTING:
            raise yaml.YAMLError(f"it nests deeper than {limits.NESTING} levels")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.ScalarNode) and not node.style and not is_alias:
            self._warn_if_cut(node, getattr(index, "value", None))
        # An alias costs all that it repeats; one that points into itself has no size yet.
        self._nodes += self._sizes.get(id(node), limits.YAML_NODES) if is_alias else 1
        self._sizes.setdefault(id(node), self._nodes - before)
        if self._nodes > limits.YAML_NODES:
            raise yaml.YAMLError(f"with its aliases written out it has over {limits.YAML_NODES:,} values")
        return node

    def _warn_if_cut(self, node: yaml.ScalarNode, key: Any) -> None:
        """In `look up order #12`, the number is a comment. A comment that was meant as one has a space after its #."""
        is_prose = " " in node.value or key == "description"
        if is_prose and (cut := _CUT_AT_HASH.match(self._text, node.end_mark.index)):
            warnings.warn(
                f"{self._where}, line {node.end_mark.line + 1}: YAML takes {cut[0].strip()!r} for a comment, and "
                "leaves it out. Put quotes around the text, or a space after the # of a comment.",
                stacklevel=2,
            )

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"the key {key.value!r} appears twice, on line {key.start_mark.line + 1}")
            seen.add(str(key.value))
        return node


for _tag, _pattern in {
    "bool": "true|True|TRUE|false|False|FALSE",
    "null": "~|null|",
    "int": "-?(0|[1-9][0-9]{0,30})",
    "float": r"-?(0|[1-9][0-9]*)?\.[0-9]+([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def read_yaml(path: Path, text: str | None = None) -> Any:
    """`text` stands in for what the file holds."""
    text = read_text(path, limits.YAML_BYTES) if text is None else text
    try:
        return _Loader(text, str(path)).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}, line {line}: {error.problem}. Indent with spaces, and put quotes around text that holds ': '."
        ) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The rest come from tags such as !!int.
        raise InputError(f"{path}: {error}. Correct the file.") from None


def write_text(path: Path, text: str | bytes, private: bool = False) -> None:
    """Replace the file in one step, so that a crash leaves the old one whole. Its permissions stay, and so does a link.

    A new file that is `private` is its owner's alone, and so is its folder if that is new too.
    """
    target = Path(os.path.realpath(path))
    scratch = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}"
    data = text.encode("utf-8", "backslashreplace") if isinstance(text, str) else text
    try:
        make_folder(target.parent, private)
        old = target.stat() if target.exists() else None
        if old and not stat.S_ISREG(old.st_mode):  # Such as /dev/null, which must not be replaced.
            target.write_bytes(data)
            return
        mode = OWNER_ONLY if private or old else 0o666
        try:
            with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            if old:
                _keep_access(scratch, old)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from None


def _keep_access(path: Path, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # Only root may give a file away.
                os.chown(path, *owner)
    with suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(stat.S_IMODE(old.st_mode))


def make_folder(path: Path, private: bool = False) -> None:
    path.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)


def check_writable(path: Path) -> None:
    """It leaves nothing behind, not even a folder."""
    target = Path(os.path.realpath(path))
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in target.parents if folder.exists())).close()
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from None
