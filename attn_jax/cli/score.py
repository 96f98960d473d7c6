"""`attn-jax score`"""

from pathlib import Path
from typing import Annotated

import typer

from attn_jax.cli.common import Encoding, JsonFile, Metrics, TargetColumn, Tokenize, check_outputs, report
from attn_jax.data.formats import read_columns
from attn_jax.data.formats.opening import one_file
from attn_jax.data.formats.sides import Request, Side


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
    target_column: TargetColumn = None,
    tokenize: Tokenize = None,
) -> None:
    """Score a file of translations with BLEU and chrF. Needs no model."""
    from attn_jax.evaluation.scores import Scorer

    files = [one_file(path) for path in (hypothesis, *reference, *(more_references or []))]
    check_outputs([json_file], [file.path for file in files])
    sides = (Side("target", target_lang), *[Side("target", target_lang, target_column)] * (len(files) - 1))
    hypotheses, *references = read_columns(files, Request(sides, encoding), as_written=True)
    scores = Scorer(references, target_lang, tokenize)(hypotheses, metric or ())
    report(scores | {"sentences": len(hypotheses)}, json_file)
