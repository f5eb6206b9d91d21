"""The figures as Markdown."""

import math
from dataclasses import dataclass, field
from typing import Any

from .contenders import Figures, gpulane_figures
from .rows import NOTES, Gloo, Row, Ucx

NAMES: list[str] = ["case", "gpulane", "peer", "the driver alone", "ratio"]


@dataclass
class Results:
    # By `Row.case`.
    gpulane: dict[tuple[object, ...], dict[str, Any]] = field(default_factory=dict)
    peers: dict[Ucx | Gloo | str, Figures] = field(default_factory=dict)
    floors: dict[str, float] = field(default_factory=dict)

    def ours(self, row: Row) -> float | None:
        return gpulane_figures(self.gpulane[row.case()])[row.unit] if row.case() in self.gpulane else None

    def peer(self, row: Row) -> float | None:
        return self.peers.get(row.peer or "", {}).get(row.unit)

    def floor(self, row: Row) -> float | None:
        return self.floors.get(row.floor or "")

    def ratio(self, row: Row) -> float | None:
        """How many times better gpulane is."""
        ours, theirs = self.ours(row), self.peer(row) if row.peer else self.floor(row)
        return divide(theirs, ours) if row.unit == "us" else divide(ours, theirs)


def divide(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def show(value: float | None, unit: str) -> str:
    if not value:
        return ""
    number = f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"
    return number + {"us": " µs", "x": "×"}.get(unit, f" {unit}")


def table(title: str, names: list[str], lines: list[list[str]]) -> str:
    cells = "".join(f"| {' | '.join(line)} |\n" for line in [names, ["---"] * len(names), *lines])
    return f"## {title}\n\n{cells}\n" if lines else ""


def verdict(margin: float | None) -> str:
    return "not measured" if margin is None else "met" if margin >= 1 else "**unmet**"


def compared(row: Row, results: Results) -> list[str]:
    peer = show(results.peer(row), row.unit)
    peer = peer and f"{row.peer.split()[0] if isinstance(row.peer, str) else 'Gloo' if isinstance(row.peer, Gloo) else 'UCX'} {peer}"
    return [row.title, show(results.ours(row), row.unit), peer, show(results.floor(row), row.unit), show(results.ratio(row), "x")]


def matmul(row: Row, results: Results) -> list[str]:
    times = results.gpulane.get(row.case(), {}).get("matmul") or {}
    alone, beside = times.get("alone_us"), times.get("beside_us")
    return [row.title, show(results.ours(row), row.unit), show(alone, "us"), show(beside, "us"), show(divide(beside, alone), "x")]


def own_conditions(row: Row, results: Results) -> list[list[str]]:
    """A line for each bound that gpulane's own figures or the clock set, or else one with no verdict."""
    ours, lines = results.ours(row), []
    if row.versus:
        others = [(figure, other.title) for other in row.versus if (figure := results.ours(other))]
        best, title = (min if row.unit == "us" else max)(others) if len(others) == len(row.versus) else (None, "")
        times = divide(ours, best) if row.unit == "us" else divide(best, ours)
        bound = [f"{row.within:g}×", verdict(divide(row.within, times))] if row.within else ["", ""]
        lines.append([f"{title}: {show(best, row.unit)}" if best else "", show(times, "x"), *bound])
    if row.at_most:
        lines.append(["", "", show(row.at_most, "us"), verdict(divide(row.at_most, ours))])
    if not (lines or row.peer or row.floor or "--matmul" in row.flags):
        lines.append([""] * 4)
    return [[row.title, show(ours, row.unit), *line] for line in lines]


def tables(rows: list[Row], results: Results) -> tuple[str, bool]:
    """The text, and whether no measured condition is unmet."""
    text, verdicts = "", []
    for heading, mps in [("Under MPS", True), ("Without MPS", False)]:
        if some := [row for row in rows if row.mps == mps]:
            part, more = section(some, results)
            text, verdicts = f"{text}# {heading}\n\n{part}", verdicts + more
    behind = [row for row in rows if row.peer and (results.ratio(row) or 1) < 1]
    lines = [[*compared(row, results), "yes" if row.mps else "no"] for row in behind]
    text += table("Where a peer is ahead", [*NAMES, "MPS"], lines).removeprefix("#")
    text += "".join(f"{mark} {note}\n\n" for mark, note in NOTES.items() if any(row.title.endswith(mark) for row in rows))
    met, unmet = verdicts.count(verdict(1)), verdicts.count(verdict(0))
    if verdicts:
        text += f"Of {len(verdicts)} conditions: {met} met, {unmet} unmet, {len(verdicts) - met - unmet} not measured.\n\n"
    return text, not unmet


def section(rows: list[Row], results: Results) -> tuple[str, list[str]]:
    """The tables, and their verdicts."""
    targets = [
        [*compared(row, results), f"{row.target:g}×", verdict(divide(results.ratio(row), row.target))] for row in rows if row.target
    ]
    near = [
        [row.title, show(ours, "us"), show(floor, "us"), show(times, "x"), f"{row.near_floor:g}×", verdict(divide(row.near_floor, times))]
        for row in rows
        if row.near_floor
        for ours, floor in [(results.ours(row), results.floor(row))]
        for times in [divide(ours, floor)]
    ]
    own = [line for row in rows for line in own_conditions(row, results)]
    text = table("Targets", [*NAMES, "at least", "result"], targets)
    text += table("Near the driver's floor", ["case", "gpulane", "the driver alone", "ratio", "at most", "result"], near)
    text += table("Against gpulane's own figures", ["case", "gpulane", "compared with", "times as long", "at most", "result"], own)
    text += table("Other cases", NAMES, [compared(row, results) for row in rows if (row.peer or row.floor) and not row.target])
    text += table(
        "Beside a matrix product",
        ["transfers", "bandwidth", "product alone", "product beside them", "ratio"],
        [matmul(row, results) for row in rows if "--matmul" in row.flags],
    )
    return text, [line[-1] for line in targets + near + own if line[-1]]


def agreement(rows: list[Row], own: Results, other: Results) -> str:
    lines = [
        [row.title, who, show(ours, row.unit), show(theirs, row.unit), show(divide(ours, theirs), "x")]
        for row in rows
        for who, ours, theirs in [("peer", own.peer(row), other.peer(row)), ("driver", own.floor(row), other.floor(row))]
        if theirs
    ]
    return table("Agreement with the baselines", ["case", "figure", "compare-peers", "baselines", "ratio"], lines)
