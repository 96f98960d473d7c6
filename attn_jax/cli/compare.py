"""`attn-jax compare`"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import attn_jax
from attn_jax.cli.common import Encoding, JsonFile, Metrics, Tokenize, check_outputs, write_lines
from attn_jax.cli.factories import Factory, factory_named
from attn_jax.cli.process import set_up_jax, split_the_cpu_in_two, visible
from attn_jax.data.formats import read_columns
from attn_jax.data.formats.opening import one_file
from attn_jax.data.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.evaluation import Metric
from attn_jax.files import as_path, exists

if TYPE_CHECKING:
    from attn_jax.evaluation.evaluate import EvaluationSet
    from attn_jax.evaluation.scores import Scorer
    from attn_jax.translation.translator import Translator

_FRACTIONS = {Metric.EXACT: ("exact_match", "exact match"), Metric.CER: ("cer", "CER")}


def compare(
    systems: Annotated[
        list[str], typer.Argument(metavar="BASELINE OTHER...", help="Files of translations, runs or saved models.")
    ],
    reference: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Repeat it for more references.")] = None,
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
    from attn_jax.evaluation.scores import Scorer, scorer_for

    if refused := [name for name in metric or [] if name not in _FRACTIONS]:
        raise UserError(f"compare does not offer --metric {refused[0]}. Choose exact or cer, or use `attn-jax score`.")
    systems = [str(as_path(name)) for name in systems]
    if len(set(systems)) < max(2, len(systems)):
        raise UserError("give two or more different files of translations, or runs. The first is the baseline.")
    models = [name for name in systems if as_path(name).is_dir()]
    files = {name: one_file(Path(name)) for name in systems if name not in models}
    inputs = [file.path for file in files.values()]

    if not models:
        if not reference:
            raise UserError("files of translations need --reference FILE. Give it, and their --target-lang if any.")
        all_files = [*files.values(), *map(one_file, reference)]
        check_outputs([json_file], [file.path for file in all_files])
        columns = read_columns(all_files, Request((Side("target", target_lang),) * len(all_files), encoding))
        outputs = dict(zip(systems, columns, strict=False))
        scorer = Scorer(columns[len(systems) :], target_lang or "", tokenize)
    else:
        if bool(source) != bool(reference):
            raise UserError("--source and --reference go together. Give both, or neither to use the first run's data.")
        from attn_jax.evaluation.evaluate import check_unseen, translations_to_score

        translators = _load(models, factory)
        test = _test_set(translators, [source, *reference] if source and reference else [], split, encoding)
        check_outputs([json_file], inputs + test.files)
        check_unseen(models, test)
        data = translators[models[0]].config.data
        data = dataclasses.replace(data, target_lang=target_lang or data.target_lang)
        scorer = scorer_for(data, test.references, tokenize)
        request = Request((Side("target", data.target_lang),), encoding)
        texts = {name: read_columns([file], request)[0] for name, file in files.items()}
        for name, lines in texts.items():
            if len(lines) != len(test.sources):
                raise UserError(
                    f"{name} has {len(lines):,} lines, but {test.name} has {len(test.sources):,}. Translate that set."
                )
        outputs = {name: texts.get(name) or translations_to_score(translators[name], test.sources) for name in systems}
    for name, lines in outputs.items():
        scorer.warn_about(lines, f"the lines of {name}")
    _report(scorer, outputs, metric or [], examples, json_file)


def _load(names: list[str], factory: str | None) -> dict[str, "Translator"]:
    """`--model` is for those that need it, so that a changed model can be compared with the paper's."""
    set_up_jax()
    split_the_cpu_in_two()
    from attn_jax.storage.weights import is_custom

    loaded = {name: attn_jax.load(name, model=factory_named(factory if is_custom(name) else None)) for name in names}
    languages = {name: (x.config.data.source_lang, x.config.data.target_lang) for name, x in loaded.items()}
    for name, (source, target) in languages.items():
        if (source, target) != languages[names[0]]:
            raise UserError(f"{name} translates {source} to {target}, unlike {names[0]}. Give models of one direction.")
    return loaded


def _test_set(
    translators: dict[str, "Translator"], files: list[Path], split: Literal["test", "valid"], encoding: str | None
) -> "EvaluationSet":
    from attn_jax.evaluation.evaluate import set_from_files, set_from_settings
    from attn_jax.storage.run_folder import RunFolder

    if files:
        data = next(iter(translators.values())).config.data
        sides = Side("source", data.source_lang), *[Side("target", data.target_lang)] * (len(files) - 1)
        return set_from_files(files, Request(sides, encoding))
    runs = [run for name in translators if exists((run := RunFolder(as_path(name))).manifest)]
    if not runs:
        raise UserError("saved models name no test set. Give --source and --reference.")
    return set_from_settings(runs[0].read().config.data, split, runs[0])


def _report(
    scorer: "Scorer", outputs: dict[str, list[str]], metrics: list[Metric], examples: int, json_file: Path | None
) -> None:
    from attn_jax.evaluation import significance

    rows, width = significance.paired_bootstrap(scorer, outputs), max(map(len, outputs)) + 2
    samples, columns = significance.bootstrap_samples(len(scorer.references[0])), {"bleu": "BLEU", "chrf": "chrF2"}
    if more := [column for metric, column in _FRACTIONS.items() if metric in metrics or not scorer.suits_bleu]:
        columns |= more
        for row, fractions in zip(rows, significance.paired_bootstrap_of_fractions(scorer, outputs), strict=True):
            row |= fractions

    lines = [f"{'':<{width}}{''.join(f'{label:<28}' for label in columns.values())}".rstrip()]
    for row in rows:
        cells = (
            f"{row[x]:.2f} +- {row[f'{x}_interval']:.2f}" + (f"  p = {row[f'{x}_p']:.3f}" if row[f"{x}_p"] else "")
            for x in columns
        )
        lines.append(f"{row['system']:<{width}}{''.join(f'{cell:<28}' for cell in cells)}".rstrip())
    lines.append(f"95% intervals and paired bootstrap, {samples:,} samples. A p under 0.05 is unlikely to be chance.")
    (baseline, first), *others = outputs.items()
    for name, second in others:
        for index, gain in significance.largest_differences(scorer, first, second, examples):
            texts = {"reference": scorer.references[0][index], baseline: first[index], name: second[index]}
            lines += ["", f"line {index + 1}: {name} has {gain:+.0f} chrF"]
            lines += [f"{label:<{max(width, 11)}}{text}" for label, text in texts.items()]
    if json_file:
        write_lines([json.dumps({"systems": rows, "samples": samples}, indent=2)], json_file)
    write_lines(map(visible, lines), None)
