"""The ablations' results as Markdown tables and as learning curves."""

from statistics import mean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

Result = dict[str, Any]
_PANELS_A_ROW = 5


def tables(results: dict[str, Result]) -> str:
    scores = [["Variant", "Parameters", "A pass, ms", "Rate", "Perplexity", "BLEU", "BLEU on longer pairs"]]
    gradients = [["Variant", *next(iter(results.values()))["gradient_norms"]]]
    for name, result in results.items():
        seeds = result["trials"]
        cost = [f"{result['parameters']:,}", f"{1000 * result['pass_seconds']:.0f}"]
        rate, perplexity = seeds[0]["learning_rate"], mean(seed["valid"]["perplexity"] for seed in seeds)
        scores.append([name, *cost, f"{rate:g}", f"{perplexity:.3g}", _bleu(seeds, "valid"), _bleu(seeds, "long")])
        gradients.append([name, *(f"{norm:.2g}" for norm in result["gradient_norms"].values())])
    return "\n\n".join(
        "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
        for head, *rows in (scores, gradients)
    )


def curves(results: dict[str, Result]) -> Figure:
    """A panel for each variant, with the first behind it. Each has its own scale, so that no curve is cut off."""
    baseline, *others = results
    names = others or [baseline]
    columns, rows = min(len(names), _PANELS_A_ROW), -(-len(names) // _PANELS_A_ROW)
    figure = Figure((2.2 * columns + 0.4, 2 * rows + 0.3), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, squeeze=False).ravel()
    for axes, name in zip(panels, names, strict=False):
        for shown, style in ((baseline, {"color": "0.7", "linewidth": 2.5}), (name, {"color": "C0", "linewidth": 1})):
            for seed in results[shown]["trials"]:
                axes.plot(np.linspace(0, seed["steps"], len(seed["curve"]) + 1)[1:], seed["curve"], **style)
        axes.set(title=name, yscale="log")
        axes.yaxis.set(major_locator=LogLocator(base=2), major_formatter="{x:g}", minor_locator=NullLocator())
    for axes in panels[len(names) :]:
        axes.remove()
    figure.supxlabel(f"update ({baseline} in grey; a line for each seed)", size=10)
    figure.supylabel("training loss", size=10)
    return figure


def _bleu(seeds: list[Result], split: str) -> str:
    """The mean, and the range over the seeds."""
    values = [seed[split]["bleu"] for seed in seeds if split in seed]
    spread = f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else ""
    return f"{mean(values):.1f}{spread}" if values else ""
