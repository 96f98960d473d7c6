"""How the benchmarks that train a model score it."""

import attn_jax
from attn_jax.data.corpus import Pair


def plain_scores(translator: attn_jax.Translator, pairs: list[Pair]) -> dict[str, float]:
    """Of the model alone: each line is translated whole, as it stands."""
    sources, references = zip(*pairs, strict=True)
    scores = attn_jax.evaluate(translator, sources, references, plain=True)
    return {"bleu": scores.bleu, "perplexity": scores.perplexity, "pairs": len(pairs)}
