"""`attn-jax compare`"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import attn_jax
from attn_jax.cli.arguments import Encoding, Factory, JsonFile, Language, Metrics, Tokenize
from attn_jax.cli.models import factory_named, set_up_to_translate
from attn_jax.text.writing import visible, write_lines


def compare(
    systems: Annotated[
        list[str], typer.Argument(metavar="BASELINE OTHER...", help="Files of translations, runs or saved models.")
    ],
    reference: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Repeat it for more references.")] = None,
    source_lang: Language = None,
    target_lang: Annotated[str | None, typer.Option(metavar="CODE", help="Default: that of the first model.")] = None,
    source: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For models. Default: the first run's data.")
    ] = None,
    split: Annotated[Literal["test", "valid"], typer.Option(help="Which of the first run's data to use.")] = "test",
    examples: Annotated[int, typer.Option(metavar="N", min=0, help="Show the N sentences that differ most.")] = 5,
    json_file: JsonFile = None,
    encoding: Encoding = None,
    factory: Factory = None,
    tokenize: Tokenize = None,
    metric: Metrics = None,
) -> None:
    """Test whether systems differ from a baseline by more than chance."""
    from attn_jax.evaluation import significance
    from attn_jax.evaluation.comparing import is_a_model

    if any(map(is_a_model, systems)):
        set_up_to_translate(systems, [], factory)
    test_set = {"source": source, "references": reference or (), "split": split, "encoding": encoding}
    scoring = {"source_lang": source_lang, "target_lang": target_lang, "metrics": metric or (), "tokenize": tokenize}
    options: dict[str, Any] = {**test_set, **scoring, "model": factory and factory_named(factory)}
    rows, labels, outputs, scorer = attn_jax.compare(systems, json_file=json_file, **options)
    width, samples = max(map(len, outputs)) + 2, significance.bootstrap_samples(len(scorer.references[0]))
    lines = [f"{'':<{width}}{''.join(f'{label:<28}' for label in labels.values())}".rstrip()]
    for row in rows:
        cells = (
            f"{row[x]:.2f} +- {row[f'{x}_interval']:.2f}" + (f"  p = {row[f'{x}_p']:.3f}" if row[f"{x}_p"] else "")
            for x in labels
        )
        lines.append(f"{row['system']:<{width}}{''.join(f'{cell:<28}' for cell in cells)}".rstrip())
    lines.append(f"95% intervals and paired bootstrap, {samples:,} samples. A p under 0.05 is unlikely to be chance.")
    (baseline, first), *others = outputs.items()
    for name, second in others:
        for index, gain in significance.largest_differences(scorer, first, second, examples):
            texts = {"reference": scorer.references[0][index], baseline: first[index], name: second[index]}
            lines += ["", f"line {index + 1}: {name} has {gain:+.0f} chrF"]
            lines += [f"{label:<{max(width, 11)}}{text}" for label, text in texts.items()]
    write_lines(map(visible, lines), None)
