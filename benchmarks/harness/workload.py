"""The arguments, sentences and tokenizer that every contestant of a benchmark gets."""

import argparse
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sentencepiece import sentencepiece_model_pb2

import attn_jax
from attn_jax.batches.stream import Stream
from attn_jax.batches.training_data import prepare_either
from attn_jax.batches.vocabulary import trained_tokenizer
from attn_jax.config.loading import load_config, with_values
from attn_jax.config.schema import Config, CorpusConfig
from attn_jax.corpus.selection import Selection, select
from attn_jax.errors import UserError
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import SOURCE, Tokenizer
from attn_jax.text.writing import check_outputs
from benchmarks.harness import variants

_MULTI30K = CorpusConfig(dataset="multi30k", split="train")
_MOST_LEARNED_PIECES = 8000  # on a few thousand sentences, more would make every word one token


class Workload(NamedTuple):
    config: Config  # names the corpus as `data.train`, and the tokenizer
    text: str  # what the sentences are, in words
    folder: Path  # for scratch files
    parents_tokenizer: Tokenizer | None = None  # in a fine-tune, and in pretraining

    def selection(self) -> Selection:
        return select(self.config.data)

    def data(self) -> Any:
        return prepare_either(self.config, self.parents_tokenizer, is_resumed=True)  # so the settings stay as they are

    def stream(self) -> Stream:
        return self.data().stream(self.config)

    def tokenizer(self) -> Tokenizer:
        return self.parents_tokenizer or SentencePieceTokenizer.read(Path(self.config.tokenizer.model or ""))


def parser(
    description: str | None, config: str, peers: Sequence[str] = (), *, with_variants: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    words = f"A preset or YAML file (default: {config}), and settings. data.train names the text (default: Multi30k)."
    parser.add_argument("words", nargs="*", metavar="[CONFIG] KEY=VALUE", help=words)
    parser.add_argument("--json", type=Path, metavar="FILE")
    if peers:
        parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    if with_variants:
        variants.add_option(parser)
    parser.set_defaults(config=config)
    return parser


def run(parser: argparse.ArgumentParser, benchmark: Callable[[argparse.Namespace, Workload], None]) -> None:
    arguments = parser.parse_intermixed_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # contestants share the GPU
    try:
        check_outputs([arguments.json], [])
        with tempfile.TemporaryDirectory() as folder:
            named = bool(arguments.words) and "=" not in arguments.words[0]
            config = load_config(arguments.words[0] if named else arguments.config, *arguments.words[named:])
            benchmark(arguments, _workload(config, Path(folder)))
    except UserError as error:
        parser.exit(2, f"error: {error}\n")


def _workload(config: Config, folder: Path) -> Workload:
    like_the_peers = {"optimizer": "adam", "weight_decay": 0.0, "r_drop": 0.0, "subword_dropout": 0.0, "patience": None}
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, **like_the_peers))  # type: ignore[arg-type]
    if config.data.noise_density:
        return _of_plain_text(with_values(config, {"data.valid": None, "data.hold_out": 0, "train.fit": False}), folder)
    data = dataclasses.replace(
        config.data,
        source_lang=config.data.source_lang or "en",
        target_lang=config.data.target_lang or "de",
        train=config.data.train or _MULTI30K,
        valid=None,
        test=None,
        hold_out=0,
    )
    try:
        selection = select(data)
    except UserError as error:
        if data.dir or data.train != _MULTI30K:
            raise
        print(f"warning: timing synthetic sentences, because {error}", file=sys.stderr)
        data = dataclasses.replace(data, train=CorpusConfig(dataset="synthetic", split="train"))
        selection = select(data)

    tokenizer = config.tokenizer
    if not (tokenizer.model or config.train.init_from):
        learned = dataclasses.replace(tokenizer, vocab_size=min(tokenizer.vocab_size, _MOST_LEARNED_PIECES))
        path = folder / "tokenizer.model"
        path.write_bytes(_padded(trained_tokenizer(learned, selection), tokenizer.vocab_size))
        tokenizer = dataclasses.replace(tokenizer, model=str(path))
    text = "; ".join(
        " and ".join(file.path.name for file in corpus.origin.files) or corpus.name for corpus in selection.corpora
    )
    config = dataclasses.replace(config, data=data, tokenizer=tokenizer)
    return _as_a_fine_tune(config, text, folder) if config.train.init_from else Workload(config, text, folder)


def _of_plain_text(config: Config, folder: Path) -> Workload:
    """Both sides pretrain one T5. A new one is exported for transformers."""
    if config.train.init_from:
        return _as_a_fine_tune(config, str(config.data.train), folder)
    data = attn_jax.prepare(config)
    attn_jax.export(data.seq2seq, folder / "untrained", "huggingface")
    return Workload(data.config, str(config.data.train), folder, data.tokenizer)


def _as_a_fine_tune(config: Config, text: str, folder: Path) -> Workload:
    from attn_jax.core.model.transformer import Transformer
    from attn_jax.storage.run_folder import RunFolder
    from attn_jax.training.plan.own_parts import NONE_OF_THEM
    from attn_jax.training.plan.settings import settle

    settled: Any = settle(config, RunFolder(folder / "unused"), Transformer, NONE_OF_THEM)
    data = prepare_either(
        settled.config, settled.parent.seq2seq.tokenizer
    )  # which drops the prompt if it is no translation
    return Workload(data.config, text, folder, data.tokenizer)


def _padded(tokenizer: Tokenizer, size: int) -> bytes:
    """Adds pieces that no text has, so that the model has its full size on any corpus."""
    model = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.files[SOURCE])  # type: ignore[attr-defined]
    for index in range(tokenizer.vocab_size, size):
        model.pieces.add(piece=f"▁<{index}>", score=-index)
    return model.SerializeToString()
