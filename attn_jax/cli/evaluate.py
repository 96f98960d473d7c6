"""`attn-jax eval`"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

import attn_jax
from attn_jax.cli.common import Checkpoint, JsonFile, Model, Overrides, check_outputs, report, write_lines
from attn_jax.cli.process import search_two_batches_at_once, set_up_jax
from attn_jax.data.text import read_aligned
from attn_jax.errors import UserError

if TYPE_CHECKING:
    from attn_jax.config.schema import Config

log = logging.getLogger(__name__)


class _TestSet(NamedTuple):
    name: str
    files: list[Path]
    sources: list[str]
    references: list[list[str]]


def evaluate(
    model: Model,
    overrides: Overrides = None,
    source: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the run's own data.")] = None,
    reference: Annotated[list[Path] | None, typer.Option(metavar="FILE...", help="One or more references.")] = None,
    split: Annotated[Literal["test", "valid"], typer.Option(help="Which of the run's own data to use.")] = "test",
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the translations here.")] = None,
    json_file: JsonFile = None,
    checkpoint: Checkpoint = None,
    examples: Annotated[int, typer.Option(metavar="N", min=0, help="Show the first N translations.")] = 0,
) -> None:
    """Translate a test set, and print BLEU, chrF and perplexity."""
    words = overrides or []
    if bool(source) != bool(reference):
        raise UserError("--source and --reference go together. Give both, or neither to use the run's own data.")
    if reference:  # in `--reference A B`, B arrives among the settings
        reference, words = reference + [Path(w) for w in words if "=" not in w], [w for w in words if "=" in w]
    data_words = [word for word in words if word.startswith("data.")]

    set_up_jax()
    search_two_batches_at_once()
    from attn_jax.devices import describe
    from attn_jax.evaluation.likelihood import encode_pairs, likelihood
    from attn_jax.evaluation.scores import Scorer

    translator = attn_jax.load(model, *(word for word in words if word not in data_words), checkpoint=checkpoint)
    config = _with_data(model, translator.config, data_words)
    test = _from_files([source, *reference]) if source and reference else _from_settings(config, split)
    check_outputs([output, json_file], test.files)
    scorer = Scorer(test.references, config.data.target_lang or "")
    pairs = encode_pairs(test.sources, test.references[0], translator.tokenizer, config.model, test.name)

    describe(translator.runtime)
    log.info("translating %s lines: %s", f"{len(test.sources):,}", test.name)
    hypotheses = translator.translate(test.sources)
    if output:
        write_lines(hypotheses, output)
    for text, wanted, found in zip(test.sources[:examples], test.references[0], hypotheses, strict=False):
        write_lines([f"source      {text}", f"translation {found}", f"reference   {wanted}", ""], None)
    results = {
        **scorer(hypotheses)._asdict(),
        "perplexity": likelihood(translator, pairs).perplexity,
        "sentences": len(hypotheses),
        "model": f"{model}: {translator.origin}, beam {translator.config.decode.beam_size}",
    }
    report(results, json_file)


def _with_data(model: Path, config: "Config", words: list[str]) -> "Config":
    """A saved model names no data, but its run folder does."""
    from attn_jax.config.loading import override
    from attn_jax.storage.run_folder import RunFolder

    run = RunFolder(model.expanduser())
    config = run.read().config if run.manifest.exists() else config
    return override(config, words, allowed=("data.test", "data.valid", "data.dir"))


def _from_files(files: list[Path]) -> _TestSet:
    sources, *references = read_aligned(files)
    return _TestSet(" and ".join(map(str, files[:2])), files, sources, references)


def _from_settings(config: "Config", split: Literal["test", "valid"]) -> _TestSet:
    from attn_jax.data.corpus import open_corpora, read_sides

    if not (corpora := open_corpora(config.data, split)):
        raise UserError(f"this model has no data.{split}. Give --source and --reference, or data.{split}=PREFIX.")
    sources, targets = read_sides(corpora)
    files = [file for corpus in corpora for file in corpus.files]
    return _TestSet("; ".join(corpus.name for corpus in corpora), files, sources, [targets])
