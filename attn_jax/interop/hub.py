"""Fetches a model from the Hugging Face hub into that library's own cache."""

import errno
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from attn_jax.errors import TemporaryError, UserError
from attn_jax.files.paths import Name
from attn_jax.interop.generation import search_settings
from attn_jax.interop.their_files import WEIGHT_FILES, Theirs, check_no_adapter, weight_files

log = logging.getLogger(__name__)

_NAME = re.compile(r"(?!(?:runs|models)/)(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)  # OWNER/MODEL@REVISION
_TOKENIZERS = ("tokenizer.json", "spiece.model", "sentencepiece.bpe.model", "source.spm", "vocab.json")
CARD = "README.md"
_SETTINGS = ("generation_config.json", "adapter_config.json")
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "target.spm",
)


def is_hub_name(name: Name) -> bool:
    """Returns whether `name` is a model on the hub. Anything that could be a path, even a mistyped one, is not."""
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and not os.path.lexists(name.partition("/")[0])


def fetched(name: str, check: Callable[[Path], None]) -> Path:
    """Downloads a model and returns its folder. `check` sees its config.json before anything large is fetched.

    A model that is complete in the cache is used without asking the hub, unless the name has a branch or a tag.
    """
    import huggingface_hub as hub

    repository, _, revision = name.partition("@")
    whole = None
    try:
        known = hub.try_to_load_from_cache(repository, "config.json", revision=revision or None)
        whole = Path(known).parent if isinstance(known, str) and _is_complete(Path(known).parent) else None
        if whole and (revision in ("", whole.name) or hub.constants.HF_HUB_OFFLINE):
            return whole
        # All is fetched by its commit. Asking by the branch moves the cache's branch too, so that comes last.
        url = hub.hf_hub_url(repository, "config.json", revision=revision or None)
        commit = hub.get_hf_file_metadata(url).commit_hash
        folder = Path(hub.hf_hub_download(repository, "config.json", revision=commit)).parent
        whole = None  # the hub answers, so an older copy is not what was asked for
        if not _is_complete(folder):
            check(folder)
            log.info("downloading %s", name)
            _fetch_model_files(repository, folder)
        hub.hf_hub_download(repository, "config.json", revision=revision or None)
    except UserError:
        raise
    except Exception as error:  # the HTTP library's own errors come through too, and differ by version
        if not (isinstance(problem := _download_error(name, error), TemporaryError) and whole):
            raise problem from None
        log.warning("the hub cannot be reached, so %s is the copy in its cache", name)
        return whole
    return folder


def card_of(name: str, *, may_fetch: bool = False) -> Path | None:
    """Returns a model's card, if the hub's cache has it or, with `may_fetch`, if the hub gives it."""
    import huggingface_hub as hub

    repository, _, revision = name.partition("@")
    with suppress(Exception):  # a card is never worth a failure
        return Path(hub.hf_hub_download(repository, CARD, revision=revision or None, local_files_only=not may_fetch))
    return None


def _is_complete(folder: Path) -> bool:
    weights = weight_files(folder)
    return bool(weights) and all(map(Path.exists, weights)) and any((folder / name).exists() for name in _TOKENIZERS)


def _fetch_model_files(repository: str, folder: Path) -> None:
    """Downloads all but config.json. The weights come last, so a folder that has them is complete."""
    import huggingface_hub as hub

    def fetch(file: str) -> bool:
        try:
            hub.hf_hub_download(repository, file, revision=folder.name)  # which is the commit of config.json
        except (hub.errors.HfHubHTTPError, hub.errors.EntryNotFoundError) as error:
            if _status_of(error) != 404:
                raise
        return (folder / file).exists()

    for file in _SETTINGS:
        fetch(file)
    check_no_adapter(folder)
    search_settings(Theirs(folder))  # refuses a search that is not offered
    for file in (CARD, *_TOKENIZER_EXTRAS, *_TOKENIZERS):
        fetch(file)
    if not any((folder / file).exists() for file in _TOKENIZERS):
        raise UserError(f"{repository} has no tokenizer. Give a folder with both the model and its tokenizer.")
    if any(fetch(file + ending) for file in WEIGHT_FILES for ending in ("", ".index.json")):
        for shard in weight_files(folder):
            fetch(shard.name)


def _status_of(error: Exception) -> int | None:
    """Returns the HTTP status behind `error`. The library wraps a mirror's errors, which lack the hub's codes."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


def _download_error(name: str, error: Exception) -> UserError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return UserError(f"{name} is gated. Accept its terms on its page on the hub, and sign in with `hf auth login`.")
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{name}: the hub has no such revision. Give a branch, a tag or a commit after the @.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return UserError(f"{name} has no config.json, so it is no model of transformers'. Give another.")
    if constants.HF_HUB_OFFLINE:
        return UserError(
            f"{name} is neither a folder nor in the hub's cache, and HF_HUB_OFFLINE is set. Unset it once."
        )
    if _status_of(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return UserError(
            f"{name} is neither a folder here nor a model that the hub offers you. Check the name or, for a private "
            "model, sign in with `hf auth login`."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return UserError(
            f"cannot store {name}: {error.strerror}. Make room in the hub's cache, or move it with HF_HOME."
        )
    return TemporaryError(
        f"{name} is no folder here, and its download failed ({type(error).__name__}). Check the network, and run the "
        "same command again."
    )
