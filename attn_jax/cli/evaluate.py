"""`attn-jax eval`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from attn_jax.cli.common import (
    Checkpoint,
    Encoding,
    Ensemble,
    GlossaryFile,
    JsonFile,
    Metrics,
    Model,
    Overrides,
    SourceColumn,
    TargetColumn,
    Tokenize,
    check_outputs,
    report,
    write_lines,
)
from attn_jax.cli.factories import Factory
from attn_jax.cli.opening import open_translator
from attn_jax.cli.process import visible
from attn_jax.data.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.files import as_path, exists

_DATA_KEYS = tuple(
    f"data.{key}" for key in ("test", "valid", "dir", "cache_dir", "encoding", "source_lang", "target_lang")
)


def evaluate(
    model: Model,
    overrides: Overrides = None,
    source: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the run's own data.")] = None,
    reference: Annotated[list[Path] | None, typer.Option(metavar="FILE...", help="One or more references.")] = None,
    split: Annotated[Literal["test", "valid"], typer.Option(help="Which of the run's own data to use.")] = "test",
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the translations here.")] = None,
    json_file: JsonFile = None,
    ensemble: Ensemble = None,
    checkpoint: Checkpoint = None,
    examples: Annotated[int, typer.Option(metavar="N", min=0, help="Show the first N translations.")] = 0,
    metric: Metrics = None,
    encoding: Encoding = None,
    source_column: SourceColumn = None,
    target_column: TargetColumn = None,
    factory: Factory = None,
    tokenize: Tokenize = None,
    glossary: GlossaryFile = None,
) -> None:
    """Translate a test set, and print BLEU, chrF and perplexity."""
    words = overrides or []
    if bool(source) != bool(reference):
        raise UserError("--source and --reference go together. Give both, or neither to use the run's own data.")
    if reference:  # in `--reference A B`, B arrives among the settings
        reference, words = reference + [Path(w) for w in words if "=" not in w], [w for w in words if "=" in w]
    data_words = [word for word in words if word.startswith("data.")]

    from attn_jax.config.loading import override
    from attn_jax.evaluation import evaluate as evaluation
    from attn_jax.handling.glossary import Glossary
    from attn_jax.storage.run_folder import RunFolder

    own_words = [word for word in words if word not in data_words]
    translator = open_translator([model, *(ensemble or [])], own_words, checkpoint, factory, evaluates=True)
    run = RunFolder(as_path(model))  # a saved model names no data, but its run folder does
    config = override(run.read().config if exists(run.manifest) else translator.config, data_words, allowed=_DATA_KEYS)
    if source and reference:
        sides = (
            Side("source", config.data.source_lang, source_column),
            Side("target", config.data.target_lang, target_column),
        )
        test = evaluation.set_from_files(
            [source, *reference], Request((sides[0], *[sides[1]] * len(reference)), encoding)
        )
    else:
        test = evaluation.set_from_settings(config.data, split, run)
    check_outputs([output, json_file], [*test.files, glossary])

    terms = Glossary.of(glossary, config.data.source_lang, config.data.target_lang, encoding) if glossary else None
    hypotheses, results = evaluation.evaluate_fully(
        translator, test, config.data, metric or (), tokenize, glossary=terms
    )
    if output:
        write_lines(hypotheses, output)
    for text, wanted, found in zip(test.sources[:examples], test.references[0], hypotheses, strict=False):
        write_lines(map(visible, [f"source      {text}", f"translation {found}", f"reference   {wanted}", ""]), None)
    search = "sampled" if translator.config.decode.sample else f"beam {translator.config.decode.beam_size}"
    report(results | {"model": f"{model}: {translator.origin}, {search}"}, json_file)
