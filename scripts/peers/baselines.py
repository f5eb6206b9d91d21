"""A second opinion on the peers and the floors, from a directory with independent measurements of them."""

import re
import sys
from pathlib import Path

from .contenders import LOOPBACK, Figures, find, in_front, ucx_figures
from .rows import MIB, Row, Ucx
from .steps import Failed, Steps

# Each of these programs runs all its cases.
LIMIT: float = 70
FLOORS: dict[str, str] = {
    "open_us": r"ipc open 1GiB (\S+)",
    "turns_us": r"each side copies +8 B: (\S+)",
    "copy_gbps": rf"memcpy window +{256 * MIB} B: .*, (\S+) GB/s",
    "pieces_us": r"pieces of +4096 B: .*one kernel (\S+)",
    "pinned_gbps": r"pinned D2H (\S+)",
} | {f"ping_pong_{size}_us": rf"one side does both copies +{size} B: (\S+)" for size in (8, 64 << 10, MIB)}


def floors(steps: Steps, directory: Path, scratch: Path) -> dict[str, float]:
    program = str(scratch / "floors")
    steps.output(["nvcc", "-O2", "-arch=native", str(directory / "floors.cu"), "-lcuda", "-o", program], {}, LIMIT)
    output = steps.output([program], {}, LIMIT)
    ways = ("memcpy.event", "memcpy.sync", "memcpy.writevalue", "kernel.flag")
    best = min(find(rf"{way} (\S+)", output) for way in ways)
    return {name: find(pattern, output) for name, pattern in FLOORS.items()} | {"get_us": best}


def ucx(steps: Steps, directory: Path, prefix: Path | None, rows: list[Row]) -> dict[Ucx, Figures]:
    if not prefix:
        raise Failed("it needs --ucx")
    output, figures = steps.output(["bash", str(directory / "ucx-baseline.sh"), str(prefix)], {}, LIMIT), {}
    for row in rows:
        if isinstance(run := row.peer, Ucx) and not row.mps:
            start = rf"^{run.test} +{run.memory} +{'tcp +' if row.over_tcp else ''}{run.size}: +([\d. ]+)$"
            if line := re.search(start, output, re.MULTILINE):
                figures[run] = ucx_figures(line[1])
    return figures


def nixl(steps: Steps, directory: Path, packages: Path | None) -> Figures:
    variables = LOOPBACK | (in_front("PYTHONPATH", packages) if packages else {})
    output = steps.output([sys.executable, str(directory / "nixl-baseline.py")], variables, LIMIT)
    return {"us": find(r"WRITE 4096 x 4096 B: (\S+)", output)}
