"""`attn-jax score`"""

from pathlib import Path
from typing import Annotated

import typer

from attn_jax.cli.common import JsonFile, check_outputs, report


def score(
    hypothesis: Annotated[Path, typer.Option(metavar="FILE", help="The translations, one a line.")],
    reference: Annotated[list[Path], typer.Option(metavar="FILE...", help="One or more reference files.")],
    target_lang: Annotated[str, typer.Option(metavar="CODE", help="Their language, which picks BLEU's tokenizer.")],
    more_references: Annotated[list[Path] | None, typer.Argument(metavar="", hidden=True)] = None,
    json_file: JsonFile = None,
) -> None:
    """Score a file of translations with BLEU and chrF. Needs no model."""
    from attn_jax.data.text import read_aligned
    from attn_jax.evaluation.scores import Scorer

    files = [hypothesis, *reference, *(more_references or [])]
    check_outputs([json_file], files)
    hypotheses, *references = read_aligned(files)
    report(Scorer(references, target_lang)(hypotheses)._asdict() | {"sentences": len(hypotheses)}, json_file)
