"""The teams behind one process group: one for the host, and one for each GPU that its collectives have used."""

from __future__ import annotations

import itertools
import os
import secrets
import threading
from datetime import timedelta
from pathlib import Path

from torch._C._distributed_c10d import Store

from .._native import Context, Team

# The range of the setting `team_timeout`, in seconds.
SHORTEST, LONGEST = 1e-3, 365 * 86400.0


def _place() -> bytes:
    """Ranks that differ in this need a key to reach each other."""
    host = Path("/proc/sys/kernel/random/boot_id").read_text()
    return repr((host, os.readlink("/proc/self/ns/net"), os.geteuid())).encode()


class Teams:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        # A store can outlive its group, and the next group of that name must not read this one's keys.
        self._prefix = f"gpulane/{store.add(f'gpulane/groups of {rank}', 1)}"
        self._rounds, self._lock = itertools.count(), threading.Lock()
        self.timeout = min(max(timeout.total_seconds(), SHORTEST), LONGEST)
        self._settings: dict[str, object] = {"team_timeout": self.timeout}
        if len(set(self._all_gather(_place()))) > 1:
            # Whoever can read the store can already take part in the job.
            keys = self._all_gather(b"" if Context().has_key else secrets.token_bytes(32))
            if any(keys):
                self._settings["key"] = next(filter(None, keys))
        self.host = self._form(None)
        self.gpus: dict[int, Team] = {}

    def _all_gather(self, own: bytes) -> list[bytes]:
        round = next(self._rounds)
        keys = [f"{self._prefix}/{round}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self._rank], b"=" + own)  # type: ignore[arg-type]
        self._store.wait(keys, self._timeout)
        return [self._store.get(key)[1:] for key in keys]

    def _form(self, device: int | None) -> Team:
        return Team.from_all_gather(self._rank, self._size, self._all_gather, Context(device, **self._settings))

    def on(self, device: int) -> Team:
        """-1 is the host. A rank's GPU is known only from its first tensor, so the ranks then meet again."""
        if device < 0:
            return self.host
        if device not in self.gpus:
            with self._lock:
                if device not in self.gpus:
                    self.host.status()
                    self.gpus[device] = self._form(device)
        return self.gpus[device]

    def close(self) -> None:
        for team in (*self.gpus.values(), self.host):
            team.close()
