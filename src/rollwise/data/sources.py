"""Reading records from files, data sets and memory, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from rollwise import extras
from rollwise.config.data import InMemory, Source
from rollwise.errors import RollwiseError

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
_DEPTH = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_COMMA_NUMBER = re.compile(r"-?\d[\d.\s]*,\d+")  # as spreadsheets that use semicolons write them
SEPARATORS = ",;\t|"
Records = Iterator[tuple[str, Any]]  # each with its place, such as "line 3"


def read_records(source: Source) -> Records:
    try:
        yield from _reader(source)
    except OSError as error:
        raise RollwiseError(f"cannot read {source}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise RollwiseError(f"{source} is not UTF-8 text; save it as UTF-8") from None


def too_deep(where: str) -> RollwiseError:
    return RollwiseError(f"{where}: nested more than {MAX_NESTING} levels deep")


def _reader(source: Source) -> Records:
    if isinstance(source, InMemory):
        return _numbered(source.records)
    scheme, _, name = source.partition(":")
    if scheme == "hf":
        return _hub(*name.removeprefix("//").split(":", 2))
    if scheme == "reasoning-gym":
        return _reasoning_gym(*name.split(":", 2))
    readers = {".json": _json, ".parquet": _parquet, ".csv": _csv, ".tsv": _csv}
    return readers.get(Path(source).suffix.lower(), _json_lines)(Path(source))


def _numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise RollwiseError(f"{path}, line {number}: over {MAX_ROW_CHARACTERS:,} characters")
        yield line


def _json_lines(path: Path) -> Records:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(_lines(path, file), 1):
            try:
                if not line.isspace():
                    yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                raise RollwiseError(
                    f"{path}, line {number}: expected one JSON object per line "
                    f"({getattr(error, 'msg', error)}). Other formats go by the file's ending: "
                    ".json, .csv, .tsv, .parquet"
                ) from None


def _json(path: Path) -> Records:
    """One list, or objects one after another, as `datasets` writes a .json file."""
    import ijson

    builder, depth, base, count = ijson.ObjectBuilder(), 0, 0, 1
    with path.open(encoding="utf-8-sig") as file:
        plain = SimpleNamespace(read=lambda size: file.read(size).encode())
        try:
            # Event by event, since `ijson.items` takes quadratic time over deep nesting.
            for event, value in ijson.basic_parse(plain, multiple_values=True, use_float=True):
                depth += _DEPTH.get(event, 0)
                if depth > MAX_NESTING:
                    raise too_deep(f"{path}, row {count}")
                if (event, depth) in (("start_array", 1), ("end_array", 0)):
                    base = depth
                    continue
                builder.event(event, value)
                if depth == base:
                    yield f"row {count}", builder.value
                    builder, count = ijson.ObjectBuilder(), count + 1
        except ijson.JSONError as error:
            cause = str(error).splitlines()[0]
            raise RollwiseError(f"{path}, row {count}: not valid JSON: {cause}") from None


def _csv(path: Path) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines, opening = _lines(path, file), [""]
        while not opening[-1].strip(SEPARATORS + " \r\n") and (line := next(lines, "")):
            opening.append(line)
        separator = max(SEPARATORS, key=opening[-1].count)
        table = csv.reader(
            itertools.chain(opening[1:], lines),
            delimiter=separator,
            strict=True,
            skipinitialspace=True,
        )
        header: list[str] = []
        start = 1
        try:
            for cells in table:
                if header and any(map(str.strip, cells)):
                    yield f"line {start}", _csv_record(header, cells, separator)
                elif any(map(str.strip, cells)):
                    header = _csv_header(cells)
                start = table.line_num + 1
        except csv.Error as error:
            raise RollwiseError(f"{path}, line {start}: {error}") from None


def _csv_header(cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    names = [name.lower() for name in header if name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise csv.Error(f"two columns are named {twice!r}")
    return header


def _csv_record(header: list[str], cells: list[str], separator: str) -> dict[str, str | None]:
    if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
        raise csv.Error(
            f"{len(cells)} cells, and the header ({', '.join(header):.100}) has {len(header)}. It "
            "must be the first row, and a cell that holds the separator needs quotes"
        )
    if separator == ";" and (number := next(filter(_COMMA_NUMBER.fullmatch, cells), None)):
        raise csv.Error(
            f"{number!r} could be a decimal, a whole number or a list. Write decimals with a "
            "point, or save the file with commas between its cells"
        )
    # A line break within a cell is the same text, whichever system saved it.
    pairs = zip(header, cells, strict=False)
    return {name: cell.replace("\r\n", "\n") or None for name, cell in pairs if name}


def _parquet(path: Path) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            batches = parquet.ParquetFile(file).iter_batches(1024)
            yield from _numbered(record for batch in batches for record in batch.to_pylist())
    except ArrowException as error:
        raise RollwiseError(f"{path} cannot be read as Parquet: {error}") from None


def _hub(name: str, split: str = "train", subset: str | None = None) -> Records:
    datasets = extras.load("datasets", "a data set from the hub")
    try:
        rows = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        raise RollwiseError(f"cannot load the data set {name!r}: {error}") from None
    return _numbered(
        record for batch in rows.with_format("arrow").iter(1024) for record in batch.to_pylist()
    )


def _reasoning_gym(task: str, size: str = "1000", seed: str = "0") -> Records:
    gym = extras.load("reasoning_gym", "a reasoning-gym task")
    try:
        # An item is seeded with the seed plus its index, so sets with near seeds would overlap.
        return _numbered(gym.create_dataset(task, size=int(size), seed=int(seed) * 10**8))
    except (ValueError, AssertionError) as error:
        raise RollwiseError(f"expected reasoning-gym:TASK[:ROWS[:SEED]]: {error}") from None
