"""Keeps the jobs of a daemon that runs alone in SQLite."""

import asyncio
import concurrent.futures
import fcntl
import os
import sqlite3
from pathlib import Path

from elastic.concurrency.threads import SerialExecutor
from elastic.net.security import SettingsError
from elastic.rendezvous.protocol.stored import StoredJob
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.storage import FormatError, StorageError

_SCHEMA_VERSION = 1


class DataDir:
    """A `JobStorage` in `--data-dir`, which it locks against other daemons."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "jobs.sqlite"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise SettingsError(
                f"cannot use --data-dir {folder}: {error.strerror}. Name a folder that you own."
            ) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(
                f"another daemon is using {folder}. Give this one its own --data-dir, "
                "or make them replicas with --etcd."
            ) from None
        try:
            self._database = self._open()
        except sqlite3.Error as error:
            raise self._unreadable(error) from None
        # One thread, so that writes keep their order and a slow disk delays no heartbeat.
        self._writer = SerialExecutor("sqlite")

    def load(self) -> list[StoredJob]:
        """Reads every job. Raises `FormatError`."""
        try:
            rows = self._database.execute(
                "SELECT name, CAST(record AS BLOB), CAST(members AS BLOB) FROM jobs"
            ).fetchall()
        except sqlite3.Error as error:
            raise self._unreadable(error) from None
        return [
            storage.load_job(f"job {name!r} in {self._path}", record or b"", members)
            for name, record, members in rows
        ]

    async def save(self, job: StoredJob, with_members: bool) -> None:
        await self._write(
            "INSERT INTO jobs VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE SET "
            "record = excluded.record, members = coalesce(excluded.members, members)",
            job.name,
            storage.dump(job).decode(),
            storage.dump_members(job).decode() if with_members else None,
        )

    async def delete(self, name: str) -> None:
        await self._write("DELETE FROM jobs WHERE name = ?", name)

    def is_leader(self) -> bool:
        return True

    def close(self) -> None:
        if self._writer.last is not None:
            concurrent.futures.wait([self._writer.last])
        self._database.close()
        os.close(self._lock)

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > _SCHEMA_VERSION:
            raise FormatError(
                f"{self._path} has format {version}, and this version reads up to "
                f"{_SCHEMA_VERSION}. Upgrade elastic-run."
            )
        # Only an empty file is written to before its jobs have been read.
        if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
            database.executescript(f"""
                PRAGMA journal_mode = WAL;
                BEGIN;
                CREATE TABLE jobs (name TEXT PRIMARY KEY, record TEXT, members TEXT);
                PRAGMA user_version = {_SCHEMA_VERSION};
                COMMIT;
            """)
        database.execute("PRAGMA synchronous = FULL")
        return database

    async def _write(self, statement: str, *values: str | None) -> None:
        written = self._writer.submit(lambda: self._database.execute(statement, values))
        try:
            await asyncio.wrap_future(written)
        except sqlite3.Error as error:
            raise StorageError(f"{self._path}: {error}") from None

    def _unreadable(self, error: sqlite3.Error) -> FormatError:
        return FormatError(
            f"cannot read {self._path}: {error}. Move it away: running jobs bring their records."
        )
