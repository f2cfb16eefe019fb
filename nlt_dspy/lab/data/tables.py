"""A file or a dataset as records, by the reader for its kind."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json as json_value

from nlt_dspy import limits
from nlt_dspy.conversation.messages import is_message
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import parse_json, read_bytes, read_text, read_yaml
from nlt_dspy.gateway.line_log import files_of
from nlt_dspy.lab.data import own_logs
from nlt_dspy.lab.data.columns import Columns, Record, read_as
from nlt_dspy.lab.data.log_lines import conversation_key
from nlt_dspy.lab.data.spreadsheets import LINE_END, from_delimited, from_workbook
from nlt_dspy.program.opening import task_file

_Item = TypeVar("_Item")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet")
HUB = "hf:"
_WHOLE_LINE = re.compile(r"(\{.*\}|\[.+\])\s*,?")
RASA_SUFFIXES = (".yml", ".yaml")
_RASA = re.compile(r"^nlu\s*:", re.M | re.I)
_COMMENT = re.compile(r"^ *#.*", re.M)
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{[^\[\]]*\}\])")


def from_path(source: str | Path, columns: Columns) -> Iterator[Record]:
    path = Path(source)
    suffix = path.suffix.lower()
    if str(source).startswith(HUB) or path.is_dir() or suffix == ".parquet":
        return from_objects(_dataset(str(source)), str(source))
    if suffix in (".xlsx", ".xlsm"):
        return from_workbook(path, columns)
    if suffix in RASA_SUFFIXES:
        return _from_rasa(path)
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: this kind of spreadsheet is not read. Save it as .xlsx or .csv.")
    if len(files := files_of(path)) == 1:
        return from_text(read_text(path), str(path), columns)
    records: list[Record] = []
    while files and len(records) <= limits.ROWS:
        file = files.pop()
        records[:0] = from_text(read_text(file), str(file), columns)
    return iter(newest(records, str(path)))


def newest(logged: list[_Item], where: str) -> list[_Item]:
    """A log only grows, so refusing one at the limit would refuse it for good."""
    if len(logged) > limits.ROWS:
        warnings.warn(f"{where}: only the newest {limits.ROWS:,} rows of this log are read.", stacklevel=2)
    return logged[-limits.ROWS :]


def from_text(text: str, where: str, columns: Columns) -> Iterator[Record]:
    is_json = Path(where).suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text)
    return own_logs.expanded(from_json(text, where), where) if is_json else from_delimited(text, where, columns)


def _dataset(source: str) -> Any:
    require("lab")
    import datasets
    import pyarrow.parquet

    with read_as(source, "a dataset", "Name a file of rows, or hf:NAME[:CONFIGURATION]:SPLIT."):
        if source.startswith(HUB):
            name, *parts = re.split(r":(?![^\[]*\])", source.removeprefix(HUB))  # Not in a slice, as train[:100].
            found = datasets.load_dataset(name, *parts[:-1], split="".join(parts[-1:]) or "train")
        elif Path(source).is_dir():
            found = datasets.load_from_disk(source)
        else:
            file = pyarrow.parquet.ParquetFile(io.BytesIO(read_bytes(Path(source))))
            limits.at_most(file.metadata.num_rows, limits.ROWS, f"{source}: number of rows", "Use a sample.")
            found = datasets.Dataset(file.read())
    if isinstance(found, dict):
        raise InputError(f"{source}: it holds the splits {', '.join(found)}. Name the folder of one.")
    return found


def from_json(text: str, where: str) -> Iterator[Record]:
    lines = [line.strip() for line in LINE_END.split(text) if line.strip()]
    # The first line may be torn, so the last has a say too.
    is_lines = len(lines) > 1 and (
        _WHOLE_LINE.fullmatch(lines[0]) or all(re.fullmatch(r'\{".*\}', lines[at]) for at in (1, -1))
    )
    if is_lines or text.startswith(own_logs.LINE_START):
        return from_lines(text, where)
    data = parse_json(text, where) if lines else []
    if isinstance(data, Mapping):
        tables = [cell for cell in data.values() if isinstance(cell, list) and cell and isinstance(cell[0], Mapping)]
        is_wrapper = len(tables) == 1 and Columns().message_in(data) is None and not is_message(tables[0][0])
        data = tables[0] if is_wrapper and not conversation_key(Record(where, dict(data))) else [data]
    return from_objects(data if isinstance(data, list) else [data], where)


def from_lines(text: str, where: str) -> Iterator[Record]:
    torn = []
    for number, line in enumerate(LINE_END.split(text), 1):
        if not line.strip():
            continue
        place, line = f"{where}, line {number}", line.rstrip().removesuffix(",")
        try:
            yield record_of(parse_json(line, place), place)
        except InputError:
            # A writer that knew no better may have appended the next line to the torn one.
            start = 0 if line.startswith(own_logs.LINE_START) else max(line.rfind('{"message"'), 0)
            if not _is_cut_short(line[: start or None].lstrip()):
                raise
            torn.append(f"line {number}")
            if start and not _is_cut_short(line[start:]):
                yield record_of(parse_json(line[start:], place), place)
    if torn:
        listed = ", ".join(torn[:5]) + (f" and {len(torn) - 5} more" if len(torn) > 5 else "")
        warnings.warn(f"{where}: skipped {listed}, which stops in the middle, as after a crash.", stacklevel=2)


def _is_cut_short(line: str) -> bool:
    try:
        json_value(line)
    except ValueError as error:
        return line.startswith("{") and str(error).startswith("EOF")
    return False


def data_beside(task: str | Path, split: str) -> Path | None:
    """The task folder's `train.*`, `dev.*` or `test.*`."""
    folder = task_file(Path(task)).parent
    files = list(folder.iterdir()) if folder.is_dir() else []
    found = sorted(path for path in files if path.stem.lower() == split and path.suffix.lower() in SUFFIXES)
    found = found or sorted(path for path in files if path.stem.lower() == split and is_rasa(path))
    if len(found) > 1:
        raise InputError(f"{folder}: both {found[0].name} and {found[1].name} are there. Keep one, or name the file.")
    return found[0] if found else None


def from_objects(items: Iterable[Any], where: str) -> Iterator[Record]:
    features = getattr(items, "features", None) or {}
    classes = {name: getattr(getattr(kind, "feature", kind), "names", None) for name, kind in features.items()}
    for number, item in enumerate(items, 1):
        record = record_of(item, getattr(item, "place", None) or f"{where}, row {number}")
        yield record._replace(cells={name: _named(cell, classes.get(name)) for name, cell in record.cells.items()})


def _named(cell: Any, names: list[str] | None) -> Any:
    """Hugging Face stores a class as its number, and -1 for an unlabelled row."""
    if names is None or cell is None:
        return cell
    if isinstance(cell, list):
        return [_named(index, names) for index in cell]
    return names[cell] if 0 <= cell < len(names) else str(cell)


def record_of(item: Any, where: str) -> Record:
    if isinstance(item, str):
        return Record(where, {"message": item})
    if isinstance(item, list) and item and is_message(item[0]):
        item = {"messages": item}
    if hasattr(item, "search_spans"):  # A trace of MLflow's.
        item = item.to_dict()
    if hasattr(item, "model_dump"):
        item = item.model_dump(exclude_defaults=True) | {"tools": list(getattr(item, "tools", ()))}
    if not hasattr(item, "items") or limits.too_deep(cells := {str(key): cell for key, cell in item.items()}):
        raise InputError(f'{where}: write a row as {{"message": TEXT, "tools": [NAMES]}}.')
    # pandas writes an empty cell as NaN.
    return Record(where, {key: None if isinstance(c, float) and math.isnan(c) else c for key, c in cells.items()})


def is_rasa(path: Path) -> bool:
    return path.suffix.lower() in RASA_SUFFIXES and path.is_file() and bool(_RASA.search(read_text(path)))


def _from_rasa(path: Path) -> Iterator[Record]:
    """Synonyms, patterns and lookup tables are passed over. `a+b` is Rasa's way to write two intents."""
    if not isinstance(blocks := _keys(read_yaml(path)).get("nlu"), list):
        raise InputError(f"{path}: a YAML file of rows must be Rasa's nlu.yml, with a list of intents under `nlu`.")
    for block in map(_keys, blocks):
        if (intent := block.get("intent")) is None:
            continue
        examples = block.get("examples") or []
        if not isinstance(examples, list):
            examples = re.findall(r"^ *+(?:- *)?+(\S.*)", _COMMENT.sub("", str(examples)), re.M)
        for number, example in enumerate(examples, 1):
            text = _ENTITY.sub(r"\1", str(_keys(example).get("text", example)))
            yield Record(f"{path}, {intent} example {number}", {"message": text, "intent": str(intent).split("+")})


def _keys(value: Any) -> dict[str, Any]:
    return {str(key).lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
