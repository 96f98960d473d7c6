"""A model with classes of the user's own. No code is stored, so their names and values are recorded and compared."""

import dataclasses
import numbers
from typing import Any

from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.inspection import custom_modules
from attn_jax.core.model.transformer import ModelFactory, Transformer
from attn_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class VouchedFor:
    """A factory whose classes may differ from those on record, as the user has given `model.custom`."""

    factory: ModelFactory

    def __call__(self, config: ModelConfig, vocab_size: int) -> Any:
        return None if isinstance(self.factory, Transformer) else self.factory(config, vocab_size)


def build_model(factory: ModelFactory, config: Config, vocab_size: int, name: object) -> Transformer:
    """Makes the model for the weights called `name`, and refuses other custom classes than those on record."""
    model = None if isinstance(factory, Transformer) else factory(config.model, vocab_size)
    if not isinstance(model, Transformer):
        raise UserError(
            "`model` should make a Transformer from its settings and its vocabulary's size, as does "
            "functools.partial(attn_jax.Transformer, feed_forward_cls=...)."
        )
    if not config.custom:
        return model
    if (parts := custom_parts(model)) is None:
        raise UserError(
            f"{name} has model.custom={config.custom}, which is not part of attn-jax. "
            "Name that model with --model MODULE:FACTORY or, from Python, pass it as model=..."
        )
    before = {text.partition("=")[0]: text for text in config.custom_fields or ()}
    pairs = [(config.custom, parts), *((before.get(text.partition("=")[0], text), text) for text in _fields_of(model))]
    for was, now in () if isinstance(factory, VouchedFor) else pairs:
        if was != now:
            raise UserError(
                f"{name} was trained with {was}, not {now}. Give the model that it was trained with or, "
                f"if the change is meant, add model.custom={config.custom}."
            )
    return model


def with_custom_parts(config: Config, model: Transformer) -> Config:
    """Records the custom classes of `model` in the settings, unless those name some already."""
    if not (parts := custom_parts(model)):
        return config
    fields = config.custom_fields or _fields_of(model) or None
    return with_values(config, {"model.custom": config.custom or parts, "model.custom_fields": fields})


def custom_parts(model: Transformer) -> str | None:
    """Returns the names of the classes in `model` that are not ours, if any."""
    return "+".join(type(part).__name__ for part in custom_modules(model)) or None


def _fields_of(model: Transformer) -> list[str]:
    """Returns the plain values that the custom classes were given, as in "Rotary.base=500"."""
    ours, found = {field.name for field in dataclasses.fields(Transformer)}, []
    for part in custom_modules(model):
        for field in dataclasses.fields(part) if dataclasses.is_dataclass(part) else ():
            text = _as_text(getattr(part, field.name, None))
            if field.name not in ours and text is not None:
                found.append(f"{type(part).__name__}.{field.name}={text}")
    return found


def _as_text(value: Any) -> str | None:
    """Returns None for a value that would read otherwise in another process."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return f"{float(value):.15g}"
    if isinstance(value, tuple | list):
        items = [_as_text(item) for item in value]
        return None if None in items else f"({', '.join(map(str, items))})"
    return repr(value) if isinstance(value, str | bool | None) else getattr(value, "__name__", None)
