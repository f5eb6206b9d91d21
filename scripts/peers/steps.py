"""Running programs under time limits."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

T = TypeVar("T")


class Failed(Exception):
    """A step gave no figure."""



def text_of(file: IO[str]) -> str:
    file.seek(0)
    return file.read()


def scratch_file() -> IO[str]:
    return tempfile.TemporaryFile("w+", errors="replace")


class Steps:
    """Runs steps within one budget, and keeps the reasons of those that failed."""

    def __init__(self, budget: float, each: float) -> None:
        self.start, self.budget, self.each = time.monotonic(), budget, each
        self.failures: list[str] = []
        self.environment: dict[str, str] = dict(os.environ)
        # Killing a client of MPS that has work in flight can hang the others.
        self.kills: bool = True

    @contextlib.contextmanager
    def started(self, words: list[str], variables: dict[str, str], out: IO[str], err: IO[str]) -> Iterator[subprocess.Popen[bytes]]:
        """A process that is killed at the end, with all that it started. Under MPS it is left to end by itself."""
        environment = self.environment | variables
        process = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True)
        try:
            yield process
        finally:
            if self.kills:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            try:
                process.wait(self.each)
            except subprocess.TimeoutExpired:
                self.failures.append(f"process {process.pid} ({words[0]}) was left running under MPS")

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def attempt(self, name: str, step: Callable[[], T]) -> T | None:
        print(f"[{self.elapsed():5.1f} s] {name}", file=sys.stderr, flush=True)
        try:
            return step()
        except (Failed, OSError, ValueError) as error:
            print(f"          failed: {error}", file=sys.stderr, flush=True)
            self.failures.append(f"{name}: {' '.join(str(error).split())}")
            return None

    def output(self, words: list[str], variables: dict[str, str], limit: float | None = None) -> str:
        limit = min(limit or self.each, self.budget - self.elapsed())
        if limit <= 0:
            raise Failed(f"the {self.budget:g} s for the whole comparison were spent")
        with scratch_file() as out, scratch_file() as err:
            with self.started(words, variables, out, err) as process:
                try:
                    status = process.wait(limit)
                except subprocess.TimeoutExpired:
                    status = None
            if status != 0:
                end = f"no end after {limit:.0f} s" if status is None else f"exit status {status}"
                raise Failed(f"{end}. {(text_of(out) + text_of(err)).strip()[-500:]}")
            return text_of(out)
