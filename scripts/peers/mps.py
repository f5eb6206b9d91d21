"""A private MPS daemon, under which two processes run on one GPU at once. It changes no setting of the card."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .steps import Steps

CONTROL: str = "nvidia-cuda-mps-control"


def control(flags: list[str], command: bytes, variables: dict[str, str]) -> None:
    """The daemon inherits the output, so that must be no pipe."""
    quiet = subprocess.DEVNULL
    try:
        subprocess.run([CONTROL, *flags], input=command, env=variables, stdout=quiet, stderr=quiet, check=True, timeout=30)
    except subprocess.SubprocessError as error:
        raise OSError(str(error)) from error


@contextlib.contextmanager
def daemon(steps: Steps, scratch: Path) -> Iterator[bool]:
    """Makes the steps within it clients of MPS, and gives whether that succeeded."""
    directory = scratch / "mps"
    directory.mkdir()
    ours = dict.fromkeys(["CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"], str(directory))

    def start() -> bool:
        control(["-d"], b"", steps.environment | ours)
        return True

    if not steps.attempt("start MPS", start):
        yield False
        return
    outside, steps.environment, steps.kills = steps.environment, steps.environment | ours, False
    try:
        yield True
    finally:
        steps.environment, steps.kills = outside, True
        steps.attempt("stop MPS", lambda: control([], b"quit\n", outside | ours))
