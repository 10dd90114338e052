"""Draw peers.png from the tables of results.md: python docs/figure.py"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
OURS, PEER = "#1f6fb2", "#a9b1ba"


def row(start):
    """Return the numbers in each cell of the results' row that starts so."""
    lines = (DOCS / "results.md").read_text(encoding="utf-8").splitlines()
    (line,) = (line for line in lines if line.startswith(f"| {start}"))
    cells = line.replace(",", "").split("|")[2:-1]
    return [[float(number) for number in re.findall(r"[\d.]+", cell)] for cell in cells]


def panels():
    for n, (_, regression, ours) in zip((5, 20), row("Mean |")[1:], strict=True):
        bars = {"scikit-learn": regression, "fewshot": ours}
        yield f"Photos, {n} per class", bars
    rows = {
        "SetFit": row("SetFit"),
        "fewshot": row("`fewshot fit` |"),
        "fewshot, tuned": row("`fewshot fit --tune`"),
    }
    bars = {f"{name}\n{cells[-1][0]:,.0f} s": cells[0][0] for name, cells in rows.items()}
    yield "Banking77 messages, 5 per class", bars


if __name__ == "__main__":
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True, width_ratios=[2.3, 2.3, 3])
    for axis, (title, bars) in zip(axes, panels(), strict=True):
        colors = [OURS if name.startswith("fewshot") else PEER for name in bars]
        drawn = axis.bar(list(bars), [100 - value for value in bars.values()], 0.6, color=colors)
        axis.bar_label(drawn, fmt="%.1f%%", padding=2)
        axis.set_title(title, fontsize=11)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set(ylabel="Wrong answers, %", ylim=(0, 25))
    figure.savefig(DOCS / "peers.png", dpi=100)
