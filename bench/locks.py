"""Locks between the processes of a benchmark."""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import Self


class Lock:
    """A named lock, held for a `with` block or, if deferred, from `acquire` to the block's end."""

    def __init__(self, name: str, *, shared: bool = False, deferred: bool = False) -> None:
        self._path = Path(tempfile.gettempdir()) / f"opfuse-bench-{os.getuid()}-{name}.lock"
        self._mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        self._deferred = deferred

    def __enter__(self) -> Self:
        self._file = self._path.open("w")
        if not self._deferred:
            self.acquire()
        return self

    def acquire(self) -> None:
        fcntl.flock(self._file, self._mode)

    def __exit__(self, *exception: object) -> None:
        # Closing is not enough if a forked child still has the file open.
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()
