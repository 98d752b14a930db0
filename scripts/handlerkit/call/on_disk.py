"""A list and a dictionary that live in temporary files, so that a run of any length needs the same memory."""

import pickle
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class DiskList(Generic[T]):
    """Filled once. Several threads may then each iterate over it."""

    def __init__(self, items: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._length = 0
        for item in items:
            pickle.dump(item, self._file)
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        offset = 0
        for _ in range(self._length):
            with self._lock:
                self._file.seek(offset)
                item = pickle.load(self._file)
                offset = self._file.tell()
            yield item


class DiskIndex:
    """Whole numbers by name, for any thread."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # The empty name asks for a temporary file.
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE numbers (name TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID")
        self._lock = threading.Lock()

    def get(self, name: str) -> int | None:
        with self._lock:
            row = self._database.execute("SELECT number FROM numbers WHERE name = ?", [name]).fetchone()
        return row[0] if row else None

    def __setitem__(self, name: str, number: int) -> None:
        with self._lock:
            self._database.execute("REPLACE INTO numbers VALUES (?, ?)", [name, number])

    def __bool__(self) -> bool:
        with self._lock:
            return bool(self._database.execute("SELECT 1 FROM numbers LIMIT 1").fetchone())
