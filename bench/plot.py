"""Draws the output of `moesaic bench --json`, and prints it as a Markdown table. Needs matplotlib.

moesaic bench yardstick --json > results.json
python bench/plot.py results.json FOLDER > table.md    # writes time.png and share.png into FOLDER
"""

from __future__ import annotations

import argparse
import json
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

OURS, PEER, FLOOR = "#1b6ac9", "#e07b1a", "#777777"
PANELS_IN_A_ROW = 4


@dataclass(frozen=True)
class Cell:
    layer: str
    tokens: int
    us: float
    floor_us: float
    error: float
    wrong: bool
    peer: str | None
    peer_us: float | None

    @staticmethod
    def of(cell: dict[str, Any]) -> Cell:
        peer = cell.get("peer", {})
        if peer.get("estimated"):  # timed on another kind of GPU, so only our share of the floor can be shown
            peer = {}
        error = cell["worst_row_error"]
        return Cell(
            layer=f"{cell['model']}, {cell['format']}, {cell['math']} math",
            tokens=cell["tokens"],
            us=cell["us"],
            floor_us=cell["floor_us"],
            error=math.nan if error is None else error,
            wrong=cell["wrong"],
            peer=peer.get("name"),
            peer_us=peer.get("us"),
        )

    @property
    def share(self) -> float:
        return self.floor_us / self.us

    @property
    def lead(self) -> float | None:
        return None if self.peer_us is None else self.peer_us / self.us


def by_layer(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    layers: dict[str, list[Cell]] = {}
    for cell in cells:
        layers.setdefault(cell.layer, []).append(cell)
    return {name: sorted(row, key=lambda cell: cell.tokens) for name, row in layers.items()}


def headline(hardware: str, cells: Sequence[Cell]) -> str:
    text = f"{hardware}, {len(cells)} cells: {statistics.geometric_mean(c.share for c in cells):.0%} of the floor"
    if leads := [cell.lead for cell in cells if cell.lead is not None]:
        text += f", {statistics.geometric_mean(leads):.2f}x the best peer"
        text += "" if len(leads) == len(cells) else f" in the {len(leads)} that have one"
    wrong = sum(cell.wrong for cell in cells)
    return text + " (geometric mean)" + (f"; {wrong} WRONG" if wrong else "")


def short_count(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else str(tokens)


def draw_panel(axes: Axes, name: str, cells: Sequence[Cell]) -> None:
    tokens = [cell.tokens for cell in cells]
    axes.loglog(tokens, [cell.floor_us for cell in cells], "--", color=FLOOR, linewidth=1.2, label="floor")
    if peers := [(cell.tokens, cell.peer_us) for cell in cells if cell.peer_us is not None]:
        axes.loglog(*zip(*peers, strict=True), "s-", color=PEER, markersize=3.5, label="best peer in each cell")
    axes.loglog(tokens, [cell.us for cell in cells], "o-", color=OURS, markersize=3.5, label="moesaic")
    for cell in cells:
        if cell.lead is not None:
            text, color = f"{cell.lead:.2f}x", OURS if cell.lead >= 1 else PEER
            highest = max(cell.us, cell.us * cell.lead)
            axes.annotate(
                text, (cell.tokens, highest), (-9, 6), textcoords="offset points", ha="center", size=8, color=color
            )
    axes.set_title(name, size=10)
    axes.margins(x=0.15, y=0.14)
    axes.set_xticks(tokens, [short_count(count) for count in tokens])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def draw_times(title: str, layers: dict[str, list[Cell]]) -> Figure:
    columns = min(len(layers), PANELS_IN_A_ROW)
    rows = math.ceil(len(layers) / columns)
    figure = plt.figure(figsize=(max(3.3 * columns, 9), 2.6 * rows + 1), layout="constrained")
    for index, (name, cells) in enumerate(layers.items()):
        draw_panel(figure.add_subplot(rows, columns, index + 1), name, cells)
    figure.axes[0].legend(frameon=False, fontsize=8, loc="lower right")
    figure.suptitle(title)
    figure.supxlabel("tokens", size=10)
    figure.supylabel("microseconds a call (lower is better)", size=10)
    return figure


def draw_shares(title: str, layers: dict[str, list[Cell]]) -> Figure:
    tokens = sorted({cell.tokens for cells in layers.values() for cell in cells})
    shares = [[math.nan] * len(tokens) for _ in layers]
    figure, axes = plt.subplots(figsize=(max(3 + len(tokens), 10), 1.3 + 0.38 * len(layers)), layout="constrained")
    for row, cells in enumerate(layers.values()):
        for cell in cells:
            column = tokens.index(cell.tokens)
            shares[row][column] = cell.share
            color = "white" if cell.share > 0.65 else "black"
            axes.text(column, row, f"{cell.share:.0%}", ha="center", va="center", color=color)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    axes.set_xticks(range(len(tokens)), [f"{count:,}" for count in tokens])
    axes.set_yticks(range(len(layers)), list(layers))
    axes.set_xlabel("tokens; a cell is the floor's time over ours (higher is better)")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle(title)
    return figure


def markdown_text(text: str) -> str:
    """A model's name may be any path, and must stay text."""
    return re.sub(r"([\\`*\[\]<>|&]|\b_)", r"\\\1", re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text))


def markdown_table(cells: Sequence[Cell]) -> str:
    columns = ["Layer", "Tokens", "µs", "Floor µs", "Share", "Error"]
    if has_peers := any(cell.peer for cell in cells):
        columns += ["Peer µs", "Lead", "Best peer"]
    rows = [columns, ["---" if name in ("Layer", "Best peer") else "---:" for name in columns]]
    for cell in cells:
        row = [markdown_text(cell.layer), f"{cell.tokens:,}", f"{cell.us:.1f}", f"{cell.floor_us:.1f}"]
        row += [f"{cell.share:.0%}", f"{cell.error:.4f}" + " **wrong**" * cell.wrong]
        if cell.peer:
            row += [f"{cell.peer_us:.1f}", f"{cell.lead:.2f}", markdown_text(cell.peer)]
        elif has_peers:
            row += [""] * 3
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.results.read_text())
        cells = [Cell.of(cell) for cell in results["cells"]]
        title = headline(results["hardware"], cells)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(
            f"{arguments.results} is not the output of `moesaic bench --json` on a GPU: {error!r}"
        ) from None

    plt.rcParams["text.parse_math"] = False
    arguments.folder.mkdir(parents=True, exist_ok=True)
    draw_times(title, by_layer(cells)).savefig(arguments.folder / "time.png", dpi=110)
    draw_shares(title, by_layer(cells)).savefig(arguments.folder / "share.png", dpi=110)
    print(markdown_text(title), markdown_table(cells), sep="\n\n")


if __name__ == "__main__":
    main()
