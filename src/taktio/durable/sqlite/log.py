"""Syncing a write-ahead log apart from the transactions that wrote it.

With `synchronous = NORMAL`, SQLite leaves out just one thing that `FULL` does: the sync of the log after each
commit. The log is one sequence, so a later sync serves every transaction before it, whoever wrote them.
"""

from __future__ import annotations

import fcntl
import os
import sys
import threading


class Log:
    """Counts the transactions that have been left unsynced. Any thread may call `sync`."""

    def __init__(self) -> None:
        self.written = self.synced = 0
        # Linux drops the pages of a failed sync from its list, so a second one succeeds and leaves a gap.
        self.is_torn = False
        self._fd = -1
        self._syncing = threading.Lock()

    def open(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR)  # SQLite has no lock on this file for a close to drop.

    def sync(self) -> bool:
        """False if the disk has failed, in which case only a whole checkpoint saves what was written."""
        with self._syncing:
            if (written := self.written) != self.synced and not self.is_torn:
                try:
                    _flush(self._fd)
                except OSError:
                    self.is_torn = True
                else:
                    self.synced = written
            return not self.is_torn

    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def emptied(self) -> None:
        """A checkpoint has put all of it in the database, and synced that."""
        with self._syncing:
            self.synced, self.is_torn = self.written, False

    def close(self) -> None:
        if self._fd >= 0:
            self.sync()
            os.close(self._fd)
            self._fd = -1

    def after_fork(self) -> None:
        self._syncing = threading.Lock()


def _flush(fd: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # fsync alone stops at the drive's cache.
    else:
        os.fdatasync(fd)
