"""Draw peers.png from the tables of results.md: python docs/figure.py"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
OUR_COLOR = "#1f6fb2"
PEER_COLOR = "#a9b1ba"


def read_row(start):
    """Find the one table row that begins with `start`. Return the numbers in each later cell."""
    lines = (DOCS / "results.md").read_text(encoding="utf-8").splitlines()
    (line,) = (line for line in lines if line.startswith(f"| {start}"))
    cells = line.replace(",", "").split("|")[2:-1]
    return [[float(number) for number in re.findall(r"[\d.]+", cell)] for cell in cells]


def read_panels():
    """Yield the title of each panel, and the accuracy of each of its bars by name."""
    _, logistic_regression, _, _, default = read_row("Mean of the five |")
    for position, n_examples in enumerate((1, 5)):
        bars = {"scikit-learn": logistic_regression[position], "fewshot": default[position]}
        yield f"Photos, {n_examples} per class", bars

    rows = {
        "SetFit": read_row("SetFit"),
        "fewshot": read_row("`fewshot fit` |"),
        "fewshot, tuned": read_row("`fewshot fit --tune`"),
    }
    bars = {}
    for name, cells in rows.items():
        (accuracy,) = cells[0]
        (seconds,) = cells[-1]
        bars[f"{name}\n{seconds:,.0f} s"] = accuracy
    yield "Banking77 messages, 5 per class", bars


if __name__ == "__main__":
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True, width_ratios=[2.3, 2.3, 3])
    for axis, (title, bars) in zip(axes, read_panels(), strict=True):
        colors = [OUR_COLOR if name.startswith("fewshot") else PEER_COLOR for name in bars]
        errors = [100 - accuracy for accuracy in bars.values()]
        drawn = axis.bar(list(bars), errors, width=0.6, color=colors)
        axis.bar_label(drawn, fmt="%.1f%%", padding=2)
        axis.set_title(title, fontsize=11)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set(ylabel="Wrong answers, %", ylim=(0, 43))
    figure.savefig(DOCS / "peers.png", dpi=100)
