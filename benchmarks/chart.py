"""Draws the README's table of speed-ups, as docs/speed.svg: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_ROOT = Path(__file__).parents[1]


def main() -> None:
    rows = re.findall(
        r"^\| ([^|]+) \| ([^|]+) \| ([\d.]+)x \|$", (_ROOT / "README.md").read_text(), re.M
    )
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(rows)), layout="constrained")
    ax = figure.subplots()
    bars = ax.barh([work for work, _, _ in rows], [float(x) for _, _, x in rows], color="#3b6ea5")
    ax.bar_label(bars, [f"{x}x {peer}" for _, peer, x in rows], padding=4, fontsize=9)
    ax.axvline(1, color="black", linewidth=0.8, zorder=0)
    ax.set(xlabel="Speed relative to the peer, on 2 CPU cores")
    ax.margins(x=0.4, y=0.02)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jsparse"}):
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(_ROOT / "docs/speed.svg", metadata=metadata)


if __name__ == "__main__":
    main()
