"""Draws the README's chart from models.json. It needs matplotlib."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import results

ROOT = Path(__file__).resolve().parent.parent
COLORS = {"fp32": "#0072b2", "tf32": "#56b4e9", "fp16": "#e69f00"}
BAR = 0.27


def draw(rows: list[results.Json]) -> Figure:
    speeds = {(row["chain"], row["precision"]): 1 / row["to_peer"] for row in rows}
    names = sorted({row["chain"].split(":")[0] for row in rows})
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, batch in zip(panels, (1, 32), strict=True):
        for place, (precision, color) in enumerate(COLORS.items(), -1):
            tops = [number + place * BAR for number in range(len(names))]
            lengths = [speeds[f"{name}:{batch}", precision] for name in names]
            bars = panel.barh(tops, lengths, BAR, color=color, label=precision)
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(f"Batch {batch}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    panels[1].legend(loc="lower right", frameon=False)
    figure.supxlabel("Speed against the better of PyTorch and torch.compile, on an H100", size=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "bench" / "models.json")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "models.png")
    args = parser.parse_args()
    rows = results.load(args.results)["rows"]
    if not rows or not all(map(results.is_scored, rows)):
        parser.error(f"{args.results} must have results, and all of them must have passed")
    draw(rows).savefig(args.output, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
