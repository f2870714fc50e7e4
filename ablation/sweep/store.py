"""A sweep's results, window by window, in SQLite. A kill at any moment loses only the group that was running."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ablation.sweep.metrics import Tally
from engine.options import LLAMA_CPP
from surgery.support.errors import SurgeryError

FILE_NAME = "sweep.sqlite"
FORMAT_VERSION = 1
_SCREENED, _ROUNDED = " (screened)", " (as llama.cpp)"
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE identity (name TEXT PRIMARY KEY, value TEXT NOT NULL, label TEXT NOT NULL);
    CREATE TABLE runtimes (description TEXT PRIMARY KEY);
    CREATE TABLE results (
        row TEXT NOT NULL, window TEXT NOT NULL, sums TEXT NOT NULL, worst TEXT NOT NULL, kld BLOB NOT NULL,
        PRIMARY KEY (row, window)
    );
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""

PRECISION = "protocol (--precision)"
NUMERICS = "numerical version of the engine"  # a name in the identity, which the first release did not have
ROUNDING = "rounding of activations"  # in an identity only with llama.cpp's; it picks which results of a store count
Identity = Mapping[str, tuple[str, str]]  # what must not change, by name: its value, and how to call that value


def window_key(ids: np.ndarray) -> str:
    """Windows are known by their tokens, so results outlive a change in how many are taken."""
    return hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()[:24]


def rounds_as_llama_cpp(kernel_set: Mapping[str, str]) -> bool:
    """Of a back end's description."""
    return kernel_set.get("activations") == LLAMA_CPP


class Store:
    """The results that were computed with llama.cpp's rounding, or those without. One file may hold both."""

    def __init__(self, database: sqlite3.Connection, is_rounded: bool = False) -> None:
        self._database, self._is_rounded = database, is_rounded

    def with_rounding(self, is_rounded: bool) -> "Store":
        return Store(self._database, is_rounded)

    def _stored_name(self, row: str, screened: bool = False) -> str:
        """Each kind of result is kept apart, under a name that no row has and an earlier release never asks for."""
        if self._is_rounded:
            row += _ROUNDED
        return row + _SCREENED if screened else row

    def save(self, results: Iterable[tuple[str, str, Tally, np.ndarray]], runtime: Mapping[str, str]) -> None:
        """Each result is a row's name, a window's key, their tally and the KLD by position. All are kept, or none."""
        lines = [
            (
                self._stored_name(row, tally.screened),
                window,
                *map(json.dumps, (tally.sums, tally.worst)),
                kld.astype("<f4").tobytes(),
            )
            for row, window, tally, kld in results
        ]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?)", lines)
            self._database.execute("INSERT OR IGNORE INTO runtimes VALUES (?)", [json.dumps(runtime, sort_keys=True)])

    def has(self, row: str, window: str) -> bool:
        return self._select("1", self._stored_name(row), window) is not None

    def has_results(self) -> bool:
        return self._database.execute("SELECT 1 FROM results").fetchone() is not None

    def rows(self) -> set[str]:
        rows = {row.removesuffix(_SCREENED) for (row,) in self._database.execute("SELECT DISTINCT row FROM results")}
        return {row.removesuffix(_ROUNDED) for row in rows if row.endswith(_ROUNDED) == self._is_rounded}

    def windows(self) -> set[str]:
        return {window for (window,) in self._database.execute("SELECT DISTINCT window FROM results")}

    def tally(self, row: str, window: str, screened: bool = False) -> Tally | None:
        if (found := self._select("sums, worst", self._stored_name(row, screened), window)) is None:
            return None
        sums, worst = map(json.loads, found)
        return Tally(sums, worst and tuple(worst), screened)

    def kld(self, row: str, window: str, screened: bool = False) -> np.ndarray:
        return np.frombuffer(self._select("kld", self._stored_name(row, screened), window)[0], "<f4")

    def runtimes(self) -> list[dict[str, str]]:
        """Every back end that has contributed, the first one first."""
        found = self._database.execute("SELECT description FROM runtimes ORDER BY rowid")
        runtimes = (json.loads(text) for (text,) in found)
        return [runtime for runtime in runtimes if rounds_as_llama_cpp(runtime) == self._is_rounded]

    def note(self, key: str) -> Any:
        """What a job found out that is no row's, or None."""
        found = self._database.execute("SELECT value FROM notes WHERE key = ?", [key]).fetchone()
        return found and json.loads(found[0])

    def save_note(self, key: str, value: object) -> None:
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", [key, json.dumps(value)])

    def _select(self, columns: str, row: str, window: str) -> Any:
        query = f"SELECT {columns} FROM results WHERE row = ? AND window = ?"
        return self._database.execute(query, [row, window]).fetchone()


@contextmanager
def open_store(
    folder: Path, identity: Identity, reproduces: Callable[[Store], bool] = lambda _: True
) -> Iterator[Store]:
    """The folder's store, made if need be, for this process alone.

    `reproduces` is asked of results that were stored with no numerical version: whether this engine still gives them.
    """
    if folder.exists() and not folder.is_dir():
        raise SurgeryError(f"{folder} is a file. The results need a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / FILE_NAME
    try:
        with FileLock(folder / ".sweep.lock", timeout=0), closing(sqlite3.connect(path)) as database:
            _prepare(database, path, identity, reproduces)
            yield Store(database, ROUNDING in identity)
    except Timeout:
        raise SurgeryError(
            f"another process is sweeping in {folder}. Wait for it to end, or choose another folder."
        ) from None
    except sqlite3.Error as error:
        raise SurgeryError(
            f"cannot use {path}: {error}. What it held is untouched; if it is damaged, move it away to start again."
        ) from error


def _prepare(database: sqlite3.Connection, path: Path, identity: Identity, reproduces: Callable[[Store], bool]) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version == 0 and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        database.executescript(_SCHEMA)
    elif version != FORMAT_VERSION:
        raise SurgeryError(
            f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade gguf-surgery, or choose another folder."
        )
    with database:
        store = Store(database)
        if not store.has_results():  # an attempt that saved nothing binds nobody
            database.execute("DELETE FROM identity")
        elif {runtime.get("precision") for runtime in store.runtimes()} == {"float32"}:
            # The first release stored the precision that was asked for, even where a CPU computed in float32.
            database.execute(
                "UPDATE identity SET value = 'float32', label = 'float32' "
                "WHERE name = ? AND NOT EXISTS (SELECT 1 FROM identity WHERE name = ?)",
                [PRECISION, NUMERICS],
            )
        stored = {
            name: (value, label) for name, value, label in database.execute("SELECT * FROM identity ORDER BY rowid")
        }
        refuse_other_job(f"{path.parent} holds a sweep", {n: stored[n] for n in stored if n != NUMERICS}, identity)
        if NUMERICS in stored and NUMERICS in identity and stored[NUMERICS][0] != identity[NUMERICS][0]:
            raise _other_numbers(path)
        binding = {name: pair for name, pair in identity.items() if name != ROUNDING}
        if stored and NUMERICS in identity and NUMERICS not in stored:
            if identity[NUMERICS][0] != "1":
                raise _other_numbers(path)
            if ROUNDING in identity:
                del binding[NUMERICS]  # the older results are exact ones, so they stay unchecked until they are used
            elif reproduces(store):
                database.execute("DELETE FROM results WHERE worst = 'null'")  # a barred token once counted as a failure
            else:
                raise _other_numbers(path)
        database.execute("CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
        database.executemany(
            "INSERT OR IGNORE INTO identity VALUES (?, ?, ?)", [(name, *pair) for name, pair in binding.items()]
        )


def refuse_other_job(holds: str, theirs: Identity, ours: Identity) -> None:
    """`holds` begins the sentence. Only what both identities name is compared."""
    for name, (value, label) in theirs.items():
        if name in ours and ours[name][0] != value:
            raise SurgeryError(
                f"{holds} with a different {name}: {label}, where this one has {ours[name][1]}. Use the same {name}, "
                "or another output folder."
            )


def _other_numbers(path: Path) -> SurgeryError:
    return SurgeryError(
        f"{path.parent} holds results from a release whose engine gives other numbers for this model, and the two "
        f"cannot be mixed. Finish with that release, or move {path} away to start again."
    )
