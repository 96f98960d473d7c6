"""Text to ids and back: what every tokenizer does. The two kinds are in `sentencepieces.py` and `json_tokenizer.py`."""

import abc
import copy
import functools
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from attn_jax.config.schema import Config
from attn_jax.config.templates import Template, parse_prompt
from attn_jax.errors import UserError
from attn_jax.files.paths import Name, as_path
from attn_jax.files.writing import write_bytes
from attn_jax.text.framing import Frame, Framing, translation_task
from attn_jax.text.languages import Role

SOURCE, TARGET, JSON, VOCABULARY = "tokenizer.model", "target.model", "tokenizer.json", "vocabulary.json"
TOKENIZER_FILES = (SOURCE, TARGET, JSON, VOCABULARY)
TAG = re.compile(r">>\S+?<<")
SENTINEL = re.compile(r"▁?<extra_id_(\d+)>")
LANGUAGE_TOKEN = re.compile(r"__[a-z]{2,3}__|[a-z]{3}_[A-Z][a-z]{3}")  # M2M-100's and NLLB's
_BREAKS = re.compile(r"(?<![ \t])[ \t]*+[\r\n]\s*")
_BYTE = re.compile("<0x[0-9A-F]{2}>")


class Tokenizer(abc.ABC):
    """One vocabulary for both languages. EOS is for the caller to add.

    A published model's has `vocabulary.json` among its `files`: the pieces in the order of their ids, the special ones,
    its framing, and its maker's JSON files, for an export.
    """

    def __init__(self, files: Mapping[str, bytes], vocabulary: Mapping[str, Any]) -> None:
        self.files, self.fingerprint = dict(files), fingerprint_of(files)
        self.pieces: list[str] = vocabulary["pieces"]
        self.vocab_size = len(self.pieces)
        self.eos_id: int = vocabulary["eos_id"]
        self.unk_id: int = vocabulary["unk_id"]
        self.pad_id: int | None = vocabulary["pad_id"]  # we pad without it, and never write it
        self.originals: dict[str, Any] = vocabulary.get("originals", {})
        self.framing = Framing(**vocabulary.get("framing", {}))
        self.frame = self.framing.frame(None, None, plain=True)
        # Such as >>de<< at the start of a source: one token, which says what to do with the rest.
        self.tags = {piece: index for index, piece in enumerate(self.pieces) if TAG.fullmatch(piece)}
        self.default_tag: str | None = ""  # for a source that has none; None if each must bring its own
        self.template: Template | None = None  # that a source is put into
        self._space = ""  # between a prefix and a source, unless the tokenizer puts one there itself
        self.unframed = self  # which all its directions share

    def __eq__(self, other: object) -> bool:
        """Tokenizers that read and write alike are equal, so that `jit` compiles once for them."""
        return isinstance(other, Tokenizer) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return self.fingerprint, self.frame, self.default_tag, self.template

    def framed(
        self,
        source_lang: str | None,
        target_lang: str | None,
        *,
        plain: bool,
        tag: str | None = "",
        prefix: str = "",
        template: Template | None = None,
    ) -> Self:
        """Returns the same tokenizer, with the ids that ask its model for this direction, or with a template.

        `prefix` has the words that a fine-tune learned for a direction that its parent lacked.
        """
        framed, frame = copy.copy(self), self.framing.frame(source_lang, target_lang, plain=plain)
        framed._space = ""
        if frame and prefix:
            frame = frame._replace(source=(*frame.source, *(words := self.encode_one(prefix))))
            framed._space = " " * (self.encode_one(f"{prefix} a") != words + self.encode_one("a"))
        framed.frame, framed.default_tag, framed.template = frame, tag, template
        return self if framed == self else framed

    def in_template(self, source: str) -> str:
        return self.template.around(source) if self.template else source

    def forced_ids(self) -> tuple[int, ...]:
        return frame.target if (frame := self.needed_frame()).is_forced else ()

    def needed_frame(self) -> Frame:
        if self.frame is None:
            raise UserError(
                "this model must be told both languages. Give --source-lang and --target-lang or, in training, "
                f"data.source_lang and data.target_lang. It has {', '.join(self.framing.sources)}."
            )
        return self.frame

    def save(self, path: Name) -> None:
        """Writes one SentencePiece model, for `load_tokenizer` or for `tokenizer.model=`."""
        if set(self.files) != {SOURCE}:
            raise UserError("an imported tokenizer is more than one file. Give load_tokenizer the model's folder.")
        try:
            write_bytes(as_path(path), self.files[SOURCE])
        except OSError as error:
            raise UserError(
                f"cannot write {path}: {error.strerror or error}. Name a file in a folder that exists."
            ) from None

    def encode(self, texts: Sequence[str], role: Role = "source", *, special_tokens: bool = False) -> list[list[int]]:
        """Returns each text's ids, with the prefix, language token, tag or template that the model needs, but no EOS.

        A token such as </s> in a text is plain text. With `special_tokens` it is that token, and nothing is put in
        front, so that this undoes `decode`.
        """
        texts = [texts] if isinstance(texts, str) else texts
        if special_tokens:
            return [self._encode_special(unicodedata.normalize("NFC", text), role) for text in texts]
        texts = list(map(self.in_template, texts)) if self.template and role == "source" else texts
        texts = [normalize(one_line(text) if "\n" in text and not self._has_line_breaks else text) for text in texts]
        tags, before = [""] * len(texts), getattr(self.needed_frame(), role)
        if self.tags and role == "source":
            tags = list(map(self._tag_for, texts))
            texts = [text.removeprefix(tag).lstrip() for tag, text in zip(tags, texts, strict=True)]
        sentences = self._encode([self._space + x for x in texts] if self._space and role == "source" else texts, role)
        sentences = [[self.tags[tag], *ids] if tag and ids else ids for tag, ids in zip(tags, sentences, strict=True)]
        return [[*before, *ids] for ids in sentences] if before else sentences

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """Returns the text of `ids`. With `special_tokens`, tokens such as </s> and the space around it all stay."""
        ids = list(map(int, ids))
        if not special_tokens:
            return self._text(ids).strip()
        text = ""
        for is_special, group in itertools.groupby(ids, set(self._special_ids.values()).__contains__):
            run = list(group)
            part = "".join(self.pieces[index] for index in run) if is_special else self._text(run)
            has_lost_its_space = text and self.pieces[run[0]].startswith("▁") and not part.startswith(" ")
            text += f" {part}" if has_lost_its_space else part
        return text

    @functools.cached_property
    def sentinels(self) -> list[int]:
        """The ids of <extra_id_0>, <extra_id_1> and so on, which stand for hidden spans. Most models have none."""
        found = {int(match[1]): at for at, piece in enumerate(self.pieces) if (match := SENTINEL.fullmatch(piece))}
        return [found[number] for number in itertools.takewhile(found.__contains__, itertools.count())]

    @functools.cached_property
    def _has_line_breaks(self) -> bool:
        return "\n" in self._text(self.encode_one("a\nb"))

    @functools.cached_property
    def _special_ids(self) -> dict[str, int]:
        own = (self.eos_id, self.unk_id, self.pad_id)
        return self.tags | {x: index for index, x in enumerate(self.pieces) if is_control(x) or index in own}

    def _encode_special(self, text: str, role: Role) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(re.split(f"({'|'.join(map(re.escape, self._special_ids))})", text)):
            ids += [self._special_ids[part]] if place % 2 else self._encode([part], role)[0]
        return ids

    def _tag_for(self, text: str) -> str:
        if (tag := self.leading_tag(text) or self.default_tag) is None:
            raise UserError(f"{text!r:.40} needs a language tag. Start it with one of {' '.join(self.tags)}")
        return tag

    def leading_tag(self, text: str) -> str:
        """Returns the one of `tags` that `text` starts with, if any."""
        return match[0] if (match := TAG.match(text)) and match[0] in self.tags else ""

    def is_blank(self, ids: Sequence[int]) -> bool:
        """Returns whether these ids decode to nothing visible."""
        return not self._text(list(ids)).strip()

    @functools.cached_property
    def blank_ids(self) -> np.ndarray:
        return np.array([self.is_blank([index]) for index in range(self.vocab_size)])

    @property
    def has_only_characters(self) -> bool:
        """Whether every piece is one character, apart from bytes, tags and special tokens."""
        return all(len(piece) == 1 or piece[0] in "<>" for piece in self.pieces)

    def piece_names(self, ids: Sequence[int]) -> list[str]:
        """Returns the pieces as people can read them, with ▁ for a space."""
        return [self.pieces[index] for index in ids]

    def byte_counts(self, ids: Sequence[int]) -> list[int]:
        """Returns how many bytes of text each token spells, apart from spaces. An unknown one counts as one."""
        pieces = (
            "?" if index == self.unk_id or _BYTE.fullmatch(self.pieces[index]) else self.pieces[index] for index in ids
        )
        return [len(piece.replace("▁", "").encode()) for piece in pieces]

    @abc.abstractmethod
    def encode_one(self, text: str) -> list[int]:
        """Encodes one source without a tag or a frame. That is much faster than `encode`, which starts threads."""

    @abc.abstractmethod
    def unknown_text(self, texts: Sequence[str], role: Role) -> list[str]:
        """Returns each stretch of `texts` that becomes the unknown token, and so is lost."""

    @abc.abstractmethod
    def _encode(self, texts: list[str], role: Role) -> list[list[int]]: ...

    @abc.abstractmethod
    def _text(self, ids: list[int]) -> str: ...


def framed_for(tokenizer: Tokenizer, config: Config, tag: str | None = "") -> Tokenizer:
    """Sets a tokenizer to the direction, or the template, in `config`."""
    data, plain = config.data, config.decode.plain
    task = None if plain else translation_task(data.tasks, data.source_lang, data.target_lang)
    prefix = task.prefix if task and task.prefix and task.prefix not in tokenizer.tags else ""
    source, target = map(data.model_code, (data.source_lang, data.target_lang))
    template = parse_prompt(data.prompt) if data.prompt else None
    return tokenizer.framed(source, target, plain=plain, tag=tag, prefix=prefix, template=template)


def is_control(piece: str) -> bool:
    """Returns whether a published model's token frames a text. Such a token is read and written only on request."""
    return piece in ("<s>", "</s>", "<pad>", "<unk>") or bool(LANGUAGE_TOKEN.fullmatch(piece))


def fingerprint_of(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()[:32]


def one_line(text: str) -> str:
    """Returns a text with a space for each line break."""
    return _BREAKS.sub(" ", text).strip()


def normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()
