"""`attn-jax eval` and `score`"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import attn_jax
from attn_jax.cli.arguments import (
    Checkpoint,
    Column,
    Encoding,
    Ensemble,
    Factory,
    GlossaryFile,
    JsonFile,
    Language,
    Metrics,
    Model,
    Overrides,
    Tokenize,
)
from attn_jax.cli.models import open_translator
from attn_jax.corpus.formats import read_columns
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.evaluation.metrics import METRICS
from attn_jax.text.archives import one_file
from attn_jax.text.writing import check_outputs, visible, write_json, write_lines


def evaluate(
    model: Model,
    overrides: Overrides = None,
    source: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the run's own data.")] = None,
    reference: Annotated[list[Path] | None, typer.Option(metavar="FILE...", help="One or more references.")] = None,
    split: Annotated[Literal["test", "valid"], typer.Option(help="Which of the run's own data to use.")] = "test",
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the translations here.")] = None,
    json_file: JsonFile = None,
    ensemble: Ensemble = None,
    source_lang: Language = None,
    target_lang: Language = None,
    checkpoint: Checkpoint = None,
    examples: Annotated[int, typer.Option(metavar="N", min=0, help="Show the first N translations.")] = 0,
    metric: Metrics = None,
    encoding: Encoding = None,
    source_column: Column = None,
    target_column: Column = None,
    factory: Factory = None,
    tokenize: Tokenize = None,
    glossary: GlossaryFile = None,
) -> None:
    """Translate a test set, and print BLEU, chrF and perplexity."""
    from attn_jax.evaluation.evaluate import evaluate_on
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
    test = attn_jax.evaluation_set(translator, *data_words, split=split, encoding=encoding, **files)
    check_outputs([output, json_file], [*test.files, glossary])

    terms = Glossary.of(glossary, test.data.source_lang, test.data.target_lang, encoding) if glossary else None
    scores = evaluate_on(translator, test, metric or (), tokenize, glossary=terms)
    if output:
        write_lines(scores.translations, output)
    print_evaluation(model, test, scores, examples, json_file)


def score(
    hypothesis: Annotated[Path, typer.Option(metavar="FILE", help="The translations, one a line.")],
    reference: Annotated[list[Path], typer.Option(metavar="FILE...", help="One or more reference files.")],
    target_lang: Annotated[
        str, typer.Option(metavar="CODE", help="Their language, if any: it picks BLEU's tokenizer.")
    ] = "",
    more_references: Annotated[list[Path] | None, typer.Argument(metavar="", hidden=True)] = None,
    json_file: JsonFile = None,
    metric: Metrics = None,
    encoding: Encoding = None,
    target_column: Column = None,
    tokenize: Tokenize = None,
) -> None:
    """Score a file of translations with BLEU and chrF. Needs no model."""
    files = [one_file(path) for path in (hypothesis, *reference, *(more_references or []))]
    check_outputs([json_file], [file.path for file in files])
    sides = (Side("target", target_lang), *[Side("target", target_lang, target_column)] * (len(files) - 1))
    hypotheses, *references = read_columns(files, Request(sides, encoding), as_written=True)
    scores = attn_jax.score(hypotheses, references, target_lang, metrics=metric or (), tokenize=tokenize)
    print_scores(scores, json_file)


def print_evaluation(name: str, test: Any, scores: Any, examples: int, json_file: Path | None = None) -> None:
    for text, wanted, found in zip(test.sources[:examples], test.references[0], scores.translations, strict=False):
        write_lines(map(visible, [f"source      {text}", f"translation {found}", f"reference   {wanted}", ""]), None)
    print_scores(scores.details | {"model": f"{name}: {scores.details['model']}"}, json_file)


def print_scores(results: dict[str, Any], json_file: Path | None) -> None:
    lines = [f"{'model':<12}{results['model']}"] if "model" in results else []
    lines.append(f"{'BLEU':<12}{results['bleu']:<8.2f}{results['signature']}")
    if "bleu_interval" in results:
        lines.append(f"{'  interval':<12}{results['bleu_interval']:<8.2f}either way, at 95%, by bootstrap")
    for group in results.get("bleu_by_length", ()):
        lengths = group["from"] if group["from"] == group["to"] else f"{group['from']} to {group['to']}"
        sources = f"{group['sentences']:,} sources of {lengths} {group['unit']}"
        lines.append(f"{'  by length':<12}{group['bleu']:<8.2f}{sources}")
    for key, label, *_ in METRICS.values():
        if key in results:
            lines.append(f"{label:<12}{results[key]:<8.2f}{results[f'{key}_signature']}")
    if "perplexity" in results:
        lines.append(f"{'perplexity':<12}{results['perplexity']:{'.2f' if results['perplexity'] < 1e6 else '.3g'}}")
    if json_file:
        write_json(results, json_file)
    write_lines(lines, None)
