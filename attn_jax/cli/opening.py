"""Opens the model that a command names, with the process set up for its engine."""

from typing import TYPE_CHECKING

from attn_jax.cli.factories import factory_named
from attn_jax.cli.process import set_up_jax, split_the_cpu_in_two
from attn_jax.errors import UserError

if TYPE_CHECKING:
    from attn_jax.translation.translator import Translator


def open_translator(
    models: list[str],
    overrides: list[str],
    checkpoint: str | None,
    factory: str | None,
    *,
    searches: bool = True,
    evaluates: bool = False,
) -> "Translator":
    from attn_jax.translation.translator import load, runtime_named_in

    if not evaluates and any(word.startswith("decode.plain_eval=") for word in overrides):
        raise UserError("decode.plain_eval is for eval. For the bare model here, set decode.plain=true.")
    if runtime_named_in(overrides).engine == "jax":
        set_up_jax()
        if searches:
            split_the_cpu_in_two()
    return load(models, *overrides, checkpoint=checkpoint, model=factory_named(factory) if factory else None)
