"""The files of a saved model, and what can be read of them without JAX."""

from attn_jax.errors import UserError
from attn_jax.files.paths import AnyPath, Name, as_path, exists, read_bytes
from attn_jax.files.writing import whole_folder
from attn_jax.text.json_tokenizer import JsonTokenizer
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import JSON, SOURCE, TOKENIZER_FILES, Tokenizer, fingerprint_of

MODEL_VERSION = 3  # of the format
MANIFEST, WEIGHTS, TRAINED_ON = "model.json", "weights.npz", "trained_on.npy"
FILES = (MANIFEST, WEIGHTS, *TOKENIZER_FILES, TRAINED_ON)


def model_path(name: Name) -> AnyPath:
    """Returns the folder of the saved model or the run of this name."""
    return whole_folder(as_path(name), MANIFEST)


def read_tokenizer(folder: AnyPath, fingerprint: str) -> Tokenizer:
    files = {name: read_bytes(folder / name) for name in TOKENIZER_FILES if exists(folder / name)}
    if fingerprint_of(files) == fingerprint:
        return JsonTokenizer(files) if JSON in files else SentencePieceTokenizer(files)
    if SOURCE in files and fingerprint_of({SOURCE: files[SOURCE]}) == fingerprint:  # the others are left-overs
        return SentencePieceTokenizer({SOURCE: files[SOURCE]})
    names = " with ".join(files) or SOURCE
    raise UserError(f"{folder}/{names} is not the vocabulary that these weights learned. Put the original back.")
