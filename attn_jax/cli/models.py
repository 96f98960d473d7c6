"""Opens a command's MODEL, and imports `--model` and `--loss`, the only options that run a user's code."""

import importlib
import sys
import traceback
from functools import reduce
from pathlib import Path
from typing import Any

import attn_jax
from attn_jax.cli.process import set_up_jax, split_the_cpu_in_two
from attn_jax.errors import UserError


def open_translator(
    models: list[str],
    overrides: list[str],
    checkpoint: str | None,
    factory: str | None,
    languages: tuple[str | None, str | None],
    **use: bool,
) -> Any:
    set_up_to_translate(models, overrides, factory, is_directed=any(languages), **use)
    make, (source, target) = factory_named(factory) if factory else None, languages
    return attn_jax.load(models, *overrides, checkpoint=checkpoint, model=make, source_lang=source, target_lang=target)


def set_up_to_translate(
    models: list[str],
    overrides: list[str],
    factory: str | None,
    *,
    searches: bool = True,
    evaluates: bool = False,
    is_directed: bool = False,
    may_need_jax: bool = False,
) -> None:
    from attn_jax.translation.loading import engine_for

    if not evaluates and any(word.startswith("decode.plain_eval=") for word in overrides):
        raise UserError("decode.plain_eval is for eval. For the bare model here, set decode.plain=true.")
    if may_need_jax or engine_for(models, overrides, has_own_model=bool(factory), is_directed=is_directed) == "jax":
        set_up_jax()
        if searches:
            split_the_cpu_in_two()


def factory_named(name: str | None) -> Any:
    """Returns the model factory that `--model` names. Its module may be installed, local, or a .py file."""
    if name is None:
        return attn_jax.Transformer
    factory = _import_object("--model", "MODULE:FACTORY, such as my_package.models:make", name)

    def make(config: Any, vocab_size: int) -> Any:
        try:
            return None if isinstance(factory, attn_jax.Transformer) else factory(config, vocab_size)
        except UserError:
            raise
        except Exception as error:
            remedy = "It is called with the model's settings and the vocabulary's size."
            raise UserError(f"--model {name}: {_describe_error(error)}. {remedy}") from None

    return make


def loss_named(name: str | None) -> Any:
    loss = _import_object("--loss", "MODULE:FUNCTION, such as my_package.losses:focal", name) if name else None
    if name and not callable(loss):
        raise UserError(f"--loss {name} is no function. Name one that takes the model, its weights, a batch and a key.")
    return loss


def _import_object(flag: str, form: str, name: str) -> Any:
    module_name, _, attribute = name.rpartition(":")
    if not (module_name and attribute):
        raise UserError(f"{flag} takes {form}, but got {name}.")
    folder = Path.cwd()
    if module_name.endswith(".py"):
        path = Path(module_name).expanduser().absolute()
        folder, module_name = path.parent, path.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            problem = f"{module_name} is neither in {folder} nor installed. Check the name."
        else:
            problem = f"{_describe_error(error)}. Mend that, and run the command again."
        raise UserError(f"{flag} {name}: {problem}") from None
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        place = module.__file__ or module_name
        raise UserError(f"{flag} {name}: {place} has no {attribute}. Check the name.") from None


def _describe_error(error: Exception) -> str:
    """Describes `error`, with the last line of the user's code in its traceback."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    theirs = [x for x in frames if not x.filename.startswith(("<", sys.prefix, sys.base_prefix))]
    place = f"{theirs[-1].filename}, line {theirs[-1].lineno}: " if theirs else ""
    return f"{place}{type(error).__name__}: {str(error).rstrip('.')}"
