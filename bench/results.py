"""The benchmark's results file and its table. Run this to print a file that was written earlier."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from locks import Lock

Json = dict[str, Any]

DEFAULT_PATH = Path(__file__).with_name("results.json")
MOST_SLOWDOWN = 1.07  # Two runs differ by a few percent.
RATIOS = ("to_peer", "to_floor", "to_unfused")
HEADINGS = {"peer_us": "pytorch_us", "to_peer": "to_pytorch", "to_floor": "to_roofline"}
COLUMNS = (
    ("kernels", "d"),
    ("time_us", ".1f"),
    ("unfused_us", ".1f"),
    ("peer_us", ".1f"),
    ("to_peer", ".2f"),
    ("to_floor", ".2f"),
    ("error", ".1e"),
)


def load(path: Path) -> Json:
    return json.loads(path.read_text()) if path.exists() else {"runs": {}, "means": [], "rows": []}


def is_scored(row: Json) -> bool:
    return row["class"] != "degenerate" and row["verdict"] == "passed"


def is_failure(row: Json) -> bool:
    excused = row["verdict"] == "inconclusive" and row["may_be_inconclusive"]
    return (row["verdict"] != "passed" and not excused) or "peer_failure" in row


def rounded(ratio: float) -> float:
    """To four digits, so that a tiny ratio does not become zero."""
    return float(f"{ratio:.4g}")


def with_ratios(row: Json) -> Json:
    """Adds opfuse's time over each other time that is known, so less is better."""
    others = {name: row.get(f"{name}_us") for name in ("peer", "floor", "unfused", "bias_relu")}
    if not row.get("time_us"):
        return row
    # cuDNN settles for a slow algorithm when memory is short, which must not count as our gain.
    if others["peer"] and row.get("stored_peer_us"):
        others["peer"] = min(others["peer"], row["stored_peer_us"])
    return row | {f"to_{name}": rounded(row["time_us"] / us) for name, us in others.items() if us}


def geometric_means(rows: list[Json]) -> list[Json]:
    groups: dict[tuple[str, str, str], list[Json]] = defaultdict(list)
    for row in rows:
        if row["class"] != "degenerate":
            groups[row["family"], row["class"], row["precision"]].append(row)
    means = []
    for (family, cls, precision), group in sorted(groups.items()):
        scored = list(filter(is_scored, group))
        mean: Json = {"family": family, "class": cls, "precision": precision}
        mean |= {"chains": len(group), "scored": len(scored)}
        for ratio in RATIOS:
            # A mean over only some of the scored chains would pass for that of all.
            if scored and all(ratio in row for row in scored):
                mean[ratio] = rounded(statistics.geometric_mean(row[ratio] for row in scored))
        means.append(mean)
    return means


def record(path: Path, run: Json, row: Json) -> None:
    """Puts `row` in place of any earlier one of its chain and precision, and writes by rename."""
    with Lock("results"):
        old = load(path)
        by_key = {(r["chain"], r["precision"]): r for r in old["rows"]}
        by_key[row["chain"], row["precision"]] = with_ratios(row) | {"run": run["started"]}
        rows = [by_key[key] for key in sorted(by_key)]
        runs = old["runs"] | {run["started"]: run}
        runs = {name: runs[name] for name in sorted({r["run"] for r in rows})}
        draft = path.with_name(f".{path.name}.part")
        new = {"runs": runs, "means": geometric_means(rows), "rows": rows}
        draft.write_text(json.dumps(new, indent=1) + "\n")
        draft.replace(path)


def report(path: Path, run: Json, row: Json) -> Json:
    """Records and prints `row`. It says so if opfuse was faster in the row that it replaces."""
    key = row["chain"], row["precision"]
    earlier = [old for old in load(path)["rows"] if (old["chain"], old["precision"]) == key]
    if earlier and earlier[0].get("time_us") and row.get("time_us"):
        ratio = row["time_us"] / earlier[0]["time_us"]
        row = row | ({"to_earlier": rounded(ratio)} if ratio > MOST_SLOWDOWN else {})
    record(path, run, row)
    print(line(row), flush=True)
    return with_ratios(row)


def _heading(name: str) -> str:
    return f"{HEADINGS.get(name, name):>7}"


def _cell(row: Json, name: str, form: str) -> str:
    return f"{'-' if row.get(name) is None else format(row[name], form):>{len(_heading(name)) + 1}}"


def header() -> str:
    return f"{'chain':32}{'':4}" + "".join(f" {_heading(name)}" for name, _ in COLUMNS)


def line(row: Json) -> str:
    row = with_ratios(row)
    notes = [row["verdict"]] if row["verdict"] != "passed" else []
    notes += [row[name] for name in ("reason", "peer_failure") if row.get(name)]
    if "to_earlier" in row:
        notes.append(f"SLOWER: {row['to_earlier']:.2f} times the stored time")
    if row["class"] != "plain":
        notes.append(row["class"])
    if "to_bias_relu" in row:
        notes.append(f"{row['to_bias_relu']:.3f} x bare cuBLASLt ({row['bias_relu_us']} us)")
    cells = "".join(_cell(row, name, form) for name, form in COLUMNS)
    return f"{row['chain']:32}{row['precision']}{cells}  {'; '.join(notes)}".rstrip()


def summary(rows: list[Json]) -> str:
    lines = [f"{'geometric mean of time':36}  scored" + "".join(f" {_heading(n)}" for n in RATIOS)]
    for mean in geometric_means(rows):
        counts = f"{mean['scored']}/{mean['chains']}"
        cells = "".join(_cell(mean, name, ".3f") for name in RATIOS)
        lines.append(f"{mean['family']:8}{mean['class']:24}{mean['precision']}{counts:>8}{cells}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?", default=DEFAULT_PATH)
    path = parser.parse_args().path
    if not (rows := load(path)["rows"]):
        parser.error(f"there are no results in {path}")
    print(header(), *map(line, rows), "", summary(rows), sep="\n")


if __name__ == "__main__":
    main()
