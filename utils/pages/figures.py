"""Plots as data URLs, so that the report is one file."""

import base64
import io
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_PANELS = {  # {loss} is the name of what the run minimises
    "{loss}": r"(train|val|full_val)/loss",
    "Validation cross-entropy by stream": r"val/loss_\w+",
    "{loss} by data set, in validation": r"val/.+/loss",
    "Fine and coarse cross-entropy": r"(train|val)/(fine|coarse)_loss",
    "Attention entropy": r"val/(coarse_)?attention_entropy",
    "Accuracy": r"(train|val|full_val)/accuracy",
    "Reranking": r"eval_tasks/.+",
    "Reward of the samples": r"(train|val)/reward",
    "Each reward": r"train/reward/.+",
    "eval_reward, which trains nothing": r"val/eval_reward",
    "Length": r"(train|val)/length",
    "Samples cut off, and groups with no signal": r"train/(unfinished|no_signal)_share",
    "Variety": r"val/(distinct|variety)",
    "Entropy": r"(train|val)/entropy",
    "KL divergence from the starting model": r"train/kl",
    "Implicit rewards": r"(train|val)/(chosen|rejected)_reward",
    "Reward margin": r"(train|val)/reward_margin",
    "Pair accuracy": r"(train|val)/(reward|likelihood)_accuracy",
    "Chosen side's cross-entropy": r"(train|val)/chosen_loss",
    "Chosen side's cross-entropy by stream": r"val/chosen_loss_\w+",
    "Share of ratios clipped": r"train/ratio_clipped_share",
    "Share of pairs clipped": r"train/clipped_share",
    "Learning rate": r"lr(/.+)?",
    "Gradient norm": "grad_norm",
}
_SIZE = (4.6, 2.9)  # inches, without a legend
_LEGEND_CHARACTERS = 64  # in a line
_LEGEND_LINE_INCHES = 0.17


def panel(xlabel: str, ylabel: str = "") -> tuple[Figure, Axes]:
    figure = Figure(_SIZE)
    figure.subplots_adjust(0.17, 0.16, 0.97, 0.97)
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.25)
    return figure, axes


def add_legend(figure: Figure, axes: Axes) -> None:
    """Under the plot, in a strip that the figure grows by, so that it covers no curve."""
    handles, labels = axes.get_legend_handles_labels()
    labels = [label if len(label) <= 48 else f"{label[:24]}…{label[-23:]}" for label in labels]
    n_columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 8))
    strip = _LEGEND_LINE_INCHES * math.ceil(len(labels) / n_columns) + 0.1
    height = _SIZE[1] + strip
    figure.set_figheight(height)
    figure.subplots_adjust(bottom=(0.16 * _SIZE[1] + strip) / height)
    legend = figure.legend(handles, labels, loc="lower center", ncols=n_columns, fontsize=8, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a data set's name may hold a dollar sign


def curves(rows: Sequence[dict[str, float]], loss: str) -> Iterator[tuple[str, str]]:
    """A title and an image for each panel that the run has figures for."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    for title, pattern in _PANELS.items():
        shown = [name for name in names if re.fullmatch(pattern, name)]
        if not shown or ("stream" in title and len(shown) == 1):
            continue
        figure, axes = panel("step")
        for i, name in enumerate(shown):
            points = np.array([(row["iter"], row[name]) for row in rows if row.get(name) is not None]).reshape(-1, 2)
            axes.plot(
                *points.T,
                marker="." if name.startswith(("val", "full", "eval")) or len(points) == 1 else None,
                linestyle="-" if i < 10 else "--",  # there are ten colours
                linewidth=1.2,
                alpha=0.6 if name.startswith("train") else 1,
                label=name.partition("loss_")[2] if "stream" in title else name,
            )
        axes.yaxis.set_major_formatter("{x:g}")  # a shared power of ten would lie outside the picture
        if len(shown) > 1:
            add_legend(figure, axes)
        yield title.format(loss=loss), png(figure)


def png(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
