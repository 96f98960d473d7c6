"""Draws BLEU against minutes of training, from the table of validation scores in `docs/quality.md`."""

import argparse
from itertools import cycle, takewhile
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_HEADER = "| Corpus | Preset | Cores | Minutes |"
_MARKERS = "osD^v"


class Run(NamedTuple):
    corpus: str
    preset: str
    cores: str
    minutes: float
    bleu: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DOCS / "images/bleu_by_minutes.png", metavar="FILE")
    output = parser.parse_args().output
    plot(runs_in((DOCS / "quality.md").read_text(encoding="utf-8"))).savefig(output)


def runs_in(page: str) -> list[Run]:
    table = takewhile(bool, page[page.index(_HEADER) :].splitlines())
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in table)
    named = [dict(zip(header, row, strict=True)) for row in rows]
    return [
        Run(row["Corpus"], row["Preset"], row["Cores"], float(row["Minutes"]), float(row["BLEU"].split()[0]))
        for row in named
    ]


def plot(runs: list[Run]) -> Figure:
    """A panel for each corpus, a colour for each preset, and a marker for each machine."""
    corpora = list(dict.fromkeys(run.corpus for run in runs))
    presets = list(dict.fromkeys(run.preset for run in runs))
    markers = dict(zip(dict.fromkeys(run.cores for run in runs), cycle(_MARKERS)))
    budgets = sorted({run.minutes for run in runs})
    figure = Figure((4.4 * len(corpora), 3.6), layout="constrained")
    for axes, corpus in zip(figure.subplots(1, len(corpora), squeeze=False)[0], corpora, strict=True):
        lines: dict[tuple[str, str], list[Run]] = {}
        for run in runs:
            if run.corpus == corpus:
                lines.setdefault((run.preset, run.cores), []).append(run)
        for (preset, cores), line in lines.items():
            axes.plot(
                [run.minutes for run in line],
                [run.bleu for run in line],
                color=f"C{presets.index(preset)}",
                marker=markers[cores],
                fillstyle="none",  # close scores would hide each other
                label=f"{preset}, {cores}",
            )
        axes.set(title=corpus, xlabel="minutes", ylabel="BLEU on validation", xscale="log")
        axes.set_xticks(budgets, [f"{minutes:g}" for minutes in budgets])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    return figure


if __name__ == "__main__":
    main()
