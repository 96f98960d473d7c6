"""`load`, which makes a translator of a MODEL, and the choice of its engine.

Engines are imported where they are chosen, so that one without JAX starts without it.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from attn_jax.config.loading import from_flat_dict, override, with_values
from attn_jax.config.schema import Config
from attn_jax.devices.machine import has_an_accelerator
from attn_jax.errors import CacheError, UserError
from attn_jax.files.paths import Name, as_path
from attn_jax.interop.exporting import check_expressible, import_ctranslate2
from attn_jax.interop.generation import search_settings
from attn_jax.interop.opening import is_published, locate, open_model
from attn_jax.interop.their_files import Theirs
from attn_jax.storage.run_folder import stored_settings
from attn_jax.text.directions import with_direction
from attn_jax.translation.engines.ctranslate2_engine import CTranslate2Engine, obstacle, refusal, unmatched_setting
from attn_jax.translation.engines.ctranslate2_models import converted
from attn_jax.translation.translator import CHANGEABLE, Translator

if TYPE_CHECKING:
    from attn_jax.core.model.transformer import ModelFactory

log = logging.getLogger(__name__)


def load(
    path: Name | Sequence[Name],
    *overrides: str,
    checkpoint: str | int | None = None,
    model: "ModelFactory | None" = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
) -> Translator:
    """Opens a model as `pretrained` does, and makes a `Translator` of it.

        attn_jax.load("google-t5/t5-small", target_lang="de").translate("The child sees a dog.")
        attn_jax.load("runs/demo", "decode.beam_size=8")

    A list is an ensemble, with the search settings of the first; they must share their tokenizer. `overrides` are
    `decode.*` and `runtime.*` settings, written as on the command line. With "runtime.engine=auto", a CPU is much
    faster, and a model that CTranslate2 has run before opens without JAX.
    """
    if not (names := [path] if isinstance(path, str | os.PathLike) else list(path)):
        raise UserError("the list of models is empty. Give one or more.")
    runtime = _settings_in(overrides).runtime

    def chosen(translator: Translator) -> Translator:
        translator.is_chosen = is_directed
        return translator

    def in_jax() -> Translator:
        # Only the first model's direction counts, as only its settings do.
        first = open_model(names[0], checkpoint, model, overrides, source_lang, target_lang)
        members = [first, *(open_model(name, checkpoint, model, overrides) for name in names[1:])]
        return chosen(Translator(members, *overrides, paths=names))

    is_directed = bool(source_lang or target_lang)
    if engine_for(names, overrides, has_own_model=model is not None, is_directed=is_directed, warns=True) == "jax":
        return in_jax()
    if what := obstacle(runtime, models=len(names)):
        raise refusal(what)
    may_use_jax = runtime.engine == "auto" and runtime.precision != "int8"
    try:
        with converted(names[0], checkpoint, model, "int8" if runtime.precision == "int8" else "float32") as found:
            config = with_direction(found.config, found.tokenizer, source_lang, target_lang)
            config = override(config, overrides, allowed=CHANGEABLE)
            engine = CTranslate2Engine(found, config, (lambda: in_jax().engine) if may_use_jax else None)
    except CacheError as error:
        if not may_use_jax:
            raise
        log.warning("%s Until then, JAX translates, which is slower.", error)
        return in_jax()
    return chosen(Translator.with_engine(engine, overrides, names))


def engine_for(
    names: Sequence[Name],
    overrides: Sequence[str],
    *,
    has_own_model: bool = False,
    is_directed: bool = False,
    warns: bool = False,
) -> str:
    """Decides `runtime.engine=auto`: on a CPU, CTranslate2 if it can do what is asked, and otherwise JAX.

    A published model that `is_directed` to a language may have other search settings than for a prompt.
    """
    runtime = _settings_in(overrides).runtime
    if runtime.engine != "auto":
        return runtime.engine
    if runtime.precision == "int8":
        return "ctranslate2"
    if has_an_accelerator() or has_own_model or obstacle(runtime, models=len(names)):
        return "jax"
    if is_published(names[0]):
        theirs = Theirs(Path(locate(names[0])))
        stored = from_flat_dict(search_settings(theirs, translating=is_directed), theirs.path)
    else:
        stored = stored_settings(as_path(names[0])) or Config()
    words = [str(word) for word in overrides if str(word).startswith("decode.")]
    decode = override(with_values(stored, {"decode.plain": False}), words, allowed=CHANGEABLE).decode
    asks_for_a_full_search = not decode.early_stopping and any(x.startswith("decode.early_stopping=") for x in words)
    if unmatched_setting(decode) or asks_for_a_full_search:
        return "jax"
    try:
        check_expressible(stored, "ctranslate2")
    except UserError:
        return "jax"
    try:
        import_ctranslate2()
    except UserError as error:
        if warns:
            log.warning("%s Until then, JAX translates, which is slower.", error)
        return "jax"
    return "ctranslate2"


def _settings_in(overrides: Sequence[str]) -> Config:
    return override(Config(), [word for word in overrides if str(word).startswith("runtime")], allowed=CHANGEABLE)
