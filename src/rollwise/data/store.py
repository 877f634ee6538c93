"""The rows of one or more sources, checked in a single pass and then kept out of memory."""

import hashlib
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Hashable, Sequence
from typing import Any

from rollwise.config import DataConfig
from rollwise.config.data import Source
from rollwise.data.rows import Row, to_row
from rollwise.data.sources import MAX_NESTING, MAX_ROW_CHARACTERS, read_records, too_deep
from rollwise.errors import RollwiseError

IN_MEMORY_BYTES = 2**26
UNKNOWN_SIZE = 2**40


class Rows(Sequence[Row]):
    def __init__(self, sources: Sequence[Source], config: DataConfig) -> None:
        self.name = ", ".join(map(str, sources))
        self._spool = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._ends = array("q", [0])
        # Rows of a kind have the same columns, roles and teacher, so one can be checked for all.
        self.examples: list[Row] = []
        self.kinds, self.sizes = array("i"), array("q")  # of each row; a size is its prompt's bytes
        self._known: dict[Hashable, int] = {}
        self._digest = hashlib.sha256()
        for source in sources:
            before = len(self)
            for place, record in read_records(source):
                self._add(to_row(f"{source}, {place}", record, config), config.teacher_column)
            if len(self) == before:
                raise RollwiseError(f"{source} has no rows")

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        start, end = self._ends[index], self._ends[index + 1]
        self._spool.seek(start)
        return Row(*pickle.loads(self._spool.read(end - start)))

    @property
    def fingerprint(self) -> str:
        """Changes when a prompt or an answer does, but not with how the file is saved."""
        return self._digest.hexdigest()

    def _add(self, row: Row, teacher_column: str | None) -> None:
        where, content, columns = row
        roles: tuple[str, ...] = ()
        if isinstance(content, str):
            text, is_plain = content, True
        else:
            roles = tuple(message["role"] for message in content)
            text = "\0".join(message["content"] for message in content)
            is_plain = all(len(message) == 2 for message in content)
        try:
            encoded = text.encode()
        except UnicodeEncodeError:
            raise RollwiseError(f"{where}: the prompt holds half of a surrogate pair") from None
        packed = _pack(row)
        answer = columns.get("answer")
        self._digest.update(b"%b\1%a\1%a\n" % (encoded, roles, str(answer)))

        teacher = teacher_column and str(columns.get(teacher_column))
        kind = self._known.setdefault((*columns, roles, answer is None, teacher), len(self._known))
        if kind == len(self.examples):
            self.examples.append(row)
        self.kinds.append(kind)
        self.sizes.append(len(encoded) if is_plain else UNKNOWN_SIZE)
        self._ends.append(self._ends[-1] + self._spool.write(packed))


def _pack(row: Row) -> bytes:
    level: list[Any] = [row.columns]
    for _ in range(MAX_NESTING):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            break
    else:
        raise too_deep(row.where)
    try:
        packed = pickle.dumps(tuple(row))
    except Exception as error:
        raise RollwiseError(f"{row.where}: a column is not plain data ({error})") from None
    if len(packed) > 4 * MAX_ROW_CHARACTERS:
        raise RollwiseError(f"{row.where}: over {MAX_ROW_CHARACTERS:,} characters")
    return packed
