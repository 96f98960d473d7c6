"""`attn-jax eval`, `score`, `compare` and `runs`, which print scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import attn_jax
from attn_jax.cli import arguments as arg
from attn_jax.cli.models import factory_named, open_translator, set_up_to_translate
from attn_jax.corpus.formats import read_with_references
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.evaluation.metrics import METRICS
from attn_jax.text.archives import one_file
from attn_jax.text.writing import check_outputs, shortened, visible, write_json, write_lines

if TYPE_CHECKING:
    from attn_jax.evaluation.runs import Checkpoint, Run

# A score's name, its heading and its decimals.
_COLUMNS = [
    ("valid_bleu", "valid BLEU", 2),
    ("valid_loss", "valid loss", 3),
    ("valid_exact_match", "exact match", 2),
    ("valid_cer", "CER", 2),
]
_ROUGE_COLUMNS = [(f"valid_{metric.key}", metric.label, 2) for metric in METRICS if metric.name == "rouge"]


def evaluate(
    model: arg.Model,
    overrides: arg.Overrides = None,
    source: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the run's own data.")] = None,
    reference: Annotated[list[Path] | None, typer.Option(metavar="FILE...", help="One or more references.")] = None,
    split: Annotated[Literal["test", "valid"], typer.Option(help="Which of the run's own data to use.")] = "test",
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the translations here.")] = None,
    json_file: arg.JsonFile = None,
    ensemble: arg.Ensemble = None,
    source_lang: arg.Language = None,
    target_lang: arg.Language = None,
    task: arg.Task = None,
    checkpoint: arg.Checkpoint = None,
    examples: Annotated[int, typer.Option(metavar="N", min=0, help="Show the first N translations.")] = 0,
    metric: arg.Metrics = None,
    encoding: arg.Encoding = None,
    source_column: arg.Column = None,
    target_column: arg.Column = None,
    factory: arg.Factory = None,
    tokenize: arg.Tokenize = None,
    glossary: arg.GlossaryFile = None,
) -> None:
    """Run a model on a test set, and print BLEU, chrF, perplexity and, for summaries, ROUGE."""
    from attn_jax.evaluation.evaluate import evaluate_on
    from attn_jax.evaluation.sets import evaluation_sets
    from attn_jax.translation.sentences.glossary import Glossary

    words = overrides or []
    if reference:  # in `--reference A B`, B arrives among the settings
        reference, words = reference + [Path(w) for w in words if "=" not in w], [w for w in words if "=" in w]
    data_words = [word for word in words if word.startswith("data.")]
    own_words = [word for word in words if word not in data_words]
    translator = open_translator(
        [model, *(ensemble or [])], own_words, checkpoint, factory, (source_lang, target_lang), evaluates=True
    )
    files: dict[str, Any] = {"source": source, "references": reference or (), "columns": (source_column, target_column)}
    sets = evaluation_sets(translator.for_task(task), *data_words, split=split, encoding=encoding, **files)
    check_outputs([output, json_file], [*(file for _, test in sets.values() for file in test.files), glossary])

    results = {}
    for name, (own, test) in sets.items():
        terms = Glossary.of(glossary, test.data.source_lang, test.data.target_lang, encoding)
        results[name] = test, evaluate_on(own, test, metric or (), tokenize, glossary=terms)
    if output:
        write_lines((" ".join(x.splitlines()) for _, scores in results.values() for x in scores.translations), output)
    print_evaluation(model, results, examples, json_file)


def score(
    hypothesis: Annotated[Path, typer.Option(metavar="FILE", help="The translations, one a line.")],
    reference: Annotated[list[Path], typer.Option(metavar="FILE...", help="One or more reference files.")],
    target_lang: Annotated[
        str, typer.Option(metavar="CODE", help="Their language, if any: it picks BLEU's tokenizer.")
    ] = "",
    more_references: Annotated[list[Path] | None, typer.Argument(metavar="", hidden=True)] = None,
    json_file: arg.JsonFile = None,
    metric: arg.Metrics = None,
    encoding: arg.Encoding = None,
    target_column: arg.Column = None,
    tokenize: arg.Tokenize = None,
) -> None:
    """Score a file of translations or answers with BLEU and chrF, or ROUGE. Needs no model."""
    files = [one_file(path) for path in (hypothesis, *reference, *(more_references or []))]
    check_outputs([json_file], [file.path for file in files])
    request = Request((Side("target", target_lang, target_column),), encoding)
    hypotheses, *references = read_with_references(files[:1], files[1:], request)
    scores = attn_jax.score(hypotheses, references, target_lang, metrics=metric or (), tokenize=tokenize)
    if json_file:
        write_json(scores, json_file)
    write_lines(_score_lines(scores), None)


def print_evaluation(model: str, results: dict[str, Any], examples: int, json_file: Path | None = None) -> None:
    """`results` has each task's set and scores. The JSON has the first task's, and each one's under "tasks"."""
    details = {task: x.details | {"model": f"{model}: {x.details['model']}"} for task, (_, x) in results.items()}
    if json_file:
        write_json(next(iter(details.values())) | ({} if "" in details else {"tasks": details}), json_file)
    for number, (task, (test, scores)) in enumerate(results.items()):
        lines, label = [""] * bool(number), "answer" if test.data.is_translation is False else "translation"
        for text, wanted, found in zip(test.sources[:examples], test.references[0], scores.translations, strict=False):
            texts = {"source": text, label: found, "reference": wanted}
            lines += [*(f"{name:<12}{shortened(x)}" for name, x in texts.items()), ""]
        write_lines(
            [*map(visible, [*lines, *[f"task        {task}"] * bool(task)]), *_score_lines(details[task])], None
        )


def _score_lines(results: dict[str, Any]) -> list[str]:
    lines = [f"{'model':<12}{results['model']}"] if "model" in results else []
    lines.append(f"{'BLEU':<12}{results['bleu']:<8.2f}{results['signature']}")
    if "bleu_interval" in results:
        lines.append(f"{'  interval':<12}{results['bleu_interval']:<8.2f}either way, at 95%, by bootstrap")
    for group in results.get("bleu_by_length", ()):
        lengths = group["from"] if group["from"] == group["to"] else f"{group['from']} to {group['to']}"
        sources = f"{group['sentences']:,} sources of {lengths} {group['unit']}"
        lines.append(f"{'  by length':<12}{group['bleu']:<8.2f}{sources}")
    for _, key, label, *_ in METRICS:
        if key in results:
            lines.append(f"{label:<12}{results[key]:<8.2f}{results[f'{key}_signature']}")
    if "perplexity" in results:
        lines.append(f"{'perplexity':<12}{results['perplexity']:{'.2f' if results['perplexity'] < 1e6 else '.3g'}}")
    return lines


def compare(
    systems: Annotated[
        list[str], typer.Argument(metavar="BASELINE OTHER...", help="Files of translations, runs or saved models.")
    ],
    reference: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Repeat it for more references.")] = None,
    source_lang: arg.Language = None,
    target_lang: Annotated[str | None, typer.Option(metavar="CODE", help="Default: that of the first model.")] = None,
    source: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For models. Default: the first run's data.")
    ] = None,
    split: Annotated[Literal["test", "valid"], typer.Option(help="Which of the first run's data to use.")] = "test",
    examples: Annotated[int, typer.Option(metavar="N", min=0, help="Show the N sentences that differ most.")] = 5,
    json_file: arg.JsonFile = None,
    encoding: arg.Encoding = None,
    factory: arg.Factory = None,
    tokenize: arg.Tokenize = None,
    metric: arg.Metrics = None,
    task: arg.Task = None,
    target_column: arg.Column = None,
) -> None:
    """Test whether systems differ from a baseline by more than chance."""
    from attn_jax.evaluation.comparing import is_a_model
    from attn_jax.evaluation.scores import bootstrap_samples, largest_differences

    if any(map(is_a_model, systems)):
        set_up_to_translate(systems, [], factory)
    test_set: dict[str, Any] = {"source": source, "references": reference or (), "split": split, "encoding": encoding}
    test_set |= {"task": task, "target_column": target_column}
    scoring = {"source_lang": source_lang, "target_lang": target_lang, "metrics": metric or (), "tokenize": tokenize}
    options: dict[str, Any] = {**test_set, **scoring, "model": factory and factory_named(factory)}
    rows, labels, outputs, scorer = attn_jax.compare(systems, json_file=json_file, **options)
    width, samples = max(map(len, outputs)) + 2, bootstrap_samples(len(scorer.references[0]))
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
        for index, gain in largest_differences(scorer, first, second, examples):
            texts = {"reference": scorer.references[0][index], baseline: first[index], name: second[index]}
            lines += ["", f"line {index + 1}: {name} has {gain:+.0f} chrF"]
            lines += [f"{label:<{max(width, 11)}}{text}" for label, text in texts.items()]
    write_lines(map(visible, lines), None)


def runs(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Run folders, or folders of them.")],
    json_file: arg.JsonFile = None,
) -> None:
    """List runs and their checkpoints: steps, validation scores, time, and the settings that differ."""
    from attn_jax.evaluation.runs import differing_keys, over_seeds

    check_outputs([json_file], [])
    found = attn_jax.list_runs(*folders)
    keys, groups = differing_keys(found), over_seeds(found)
    if json_file:
        content = {"runs": [_as_json(run, keys) for run in found], "seeds": [group._asdict() for group in groups]}
        write_json(content, json_file)

    has_other_tasks = not all(run.settings["data.is_translation"] for run in found)
    columns = _COLUMNS if has_other_tasks else _COLUMNS[:2]
    if any(checkpoint.valid_rouge1 is not None for run in found for checkpoint in run.checkpoints):
        columns = columns + _ROUGE_COLUMNS
    rows = [["run", "steps", "time", *(label for _, label, _ in columns), "settings that differ" if keys else ""]]
    for run in found:
        planned = None if run.is_finished else run.settings["train.steps"]
        steps = f"{run.step:,} of {planned:,}" if planned else f"{run.step:,}"
        settings = " ".join(f"{key}={_format_setting(run.settings[key])}" for key in keys)
        rows.append([run.name, steps, _format_duration(run.seconds), *_format_scores(run.best, columns), settings])
        rows += [
            [f"  {x.kind}", f"{x.step:,}", _format_duration(x.seconds), *_format_scores(x, columns), ""]
            for x in run.checkpoints
        ]
    lines = _format_table(rows)
    if groups:
        rows = [["mean +- standard deviation", "valid BLEU", "valid loss", "runs"]]
        for group in groups:
            scores = "{:.2f} +- {:.2f}".format(*group.valid_bleu), "{:.3f} +- {:.3f}".format(*group.valid_loss)
            rows.append([f"of {len(group.runs)} seeds", *scores, " ".join(group.runs)])
        lines += ["", *_format_table(rows)]
    write_lines(lines, None)


def _as_json(run: "Run", keys: list[str]) -> dict[str, Any]:
    return {
        "run": run.name,
        "step": run.step,
        "finished": run.is_finished,
        "seconds": run.seconds,
        "best": run.best._asdict() if run.best else None,
        "checkpoints": [checkpoint._asdict() for checkpoint in run.checkpoints],
        "settings": {key: run.settings[key] for key in keys},
    }


def _format_scores(checkpoint: "Checkpoint | None", columns: list[tuple[str, str, int]]) -> list[str]:
    values = [(getattr(checkpoint, name, None), decimals) for name, _, decimals in columns]
    return ["-" if value is None else f"{value:.{decimals}f}" for value, decimals in values]


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _format_setting(value: Any) -> str:
    """Formats a setting roughly as it is typed. A corpus shows only the keys that are set."""
    from attn_jax.config.loading import as_typed

    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_setting(inner)}" for key, inner in value.items() if inner) + "}"
    return f"[{', '.join(map(_format_setting, value))}]" if isinstance(value, tuple | list) else as_typed(value)


def _format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns the first and last columns left and the numbers between them right, and escapes control characters."""
    rows = [["".join(x if x.isprintable() else ascii(x)[1:-1] for x in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first, *numbers, last in rows:
        cells = [cell.rjust(width) for cell, width in zip(numbers, widths[1:], strict=False)]
        lines.append("  ".join([first.ljust(widths[0]), *cells, last]).rstrip())
    return lines
