"""Turns a paragraph, cue, cell or message, which is prose with markup in it, into one text to translate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count, pairwise, takewhile
from typing import Any

from attn_jax.errors import UserError
from attn_jax.translation.documents.job import Job
from attn_jax.translation.sentences.joints import with_wraps
from attn_jax.translation.sentences.spans import CARRIED, MAX_CARRIED, Kind, Use, encode_markup, line_breaks

Translate = Callable[[str, str], str]  # takes a text and its place


@dataclass(eq=False)
class Piece:
    raw: str  # as the file has it
    use: Use | None = None  # None for prose
    text: str = ""  # the prose, without the file's escapes
    name: Any = None  # what a pair shares
    partner: "Piece | None" = None
    moved: str | None = None  # what stands for `raw` among other words, if that differs
    may_stand_alone: bool = False
    may_wrap: bool = False


class Unit:
    """Collects prose and markup. Whatever the model writes, each piece of markup comes back once, nested as it was."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.text = ""  # as the model is given it
        self._unclosed: dict[Any, list[Piece]] = {}

    def prose(self, text: str, raw: str | None = None) -> None:
        self.pieces.append(Piece(text if raw is None else raw, text=text))

    def word(self, raw: str) -> None:
        self.pieces.append(Piece(raw, Use.WORD))

    def lone(self, raw: str) -> None:
        self.pieces.append(Piece(raw, Use.LONE))

    def line_break(self, raw: str, *, may_wrap: bool = False) -> None:
        """Adds what ends a sentence, unless it `may_wrap` and the sentence plainly goes on."""
        self.pieces.append(Piece(raw, Use.BREAK, may_wrap=may_wrap))

    def wrap(self) -> None:
        self.pieces.append(Piece("", Use.WRAP))

    def opens(self, name: Any, raw: str, *, may_stand_alone: bool = False) -> None:
        """Adds an opening tag. If all the words are in pairs that `may_stand_alone`, like links, each is a sentence."""
        self.pieces.append(Piece(raw, Use.LONE, name=name, may_stand_alone=may_stand_alone))  # until it is closed
        self._unclosed.setdefault(name, []).append(self.pieces[-1])

    def closes(self, name: Any, raw: str, moved: str | None = None) -> None:
        self.pieces.append(closing := Piece(raw, Use.LONE, name=name, moved=moved))
        if self._unclosed.get(name):
            closing.partner = opening = self._unclosed[name].pop()
            opening.use, closing.use = Use.OPENS, Use.CLOSES

    @property
    def raw(self) -> str:
        return "".join(piece.raw for piece in self.pieces)

    def written(self, job: Job, place: str, escaped: Callable[[str], str], translate: Translate | None = None) -> str:
        found = self.translated(job, place, translate)
        return self.raw if found is None else joined(found, escaped)

    def translated(self, job: Job, place: str, translate: Translate | None = None) -> list[Piece] | None:
        """Returns the unit's markup among the translated prose, or None if the translation equals the source."""
        if not any(character.isalpha() for piece in self.pieces for character in piece.text):
            return None
        self._settle_breaks(job.source_lang or "")
        text, markup = self._with_carried_markup(f"{job.name}, {place}")
        self.text = core = text.strip()
        if (translation := (translate or job.translate)(core, place)) == core:
            return None
        before, after = _leading_space(self.pieces), _leading_space(self.pieces[::-1])[::-1]
        start, end = sum(len(x.text) for x in before), len(text) - sum(len(x.text) for x in after)
        translation = text[start:end].replace(core, translation, 1)
        found = [markup.get(part) or [Piece("", text=part)] for part in CARRIED.split(translation) if part]
        return [*before, *(piece for pieces in found for piece in pieces), *after]

    def _settle_breaks(self, language: str) -> None:
        """Finds the breaks that only wrap a sentence. The space around the others joins them, and keeps its bytes."""
        if any(piece.may_wrap for piece in self.pieces):
            texts = ["\n" if x.may_wrap else {Use.WORD: "X", Use.BREAK: "\n\n"}.get(x.use, x.text) for x in self.pieces]  # type: ignore[arg-type]
            spans = with_wraps(line_breaks(text := "".join(texts)), text, language)
            ends = {span.start for span in spans if span.kind == Kind.BREAK}
            for piece, start in zip(self.pieces, accumulate(map(len, texts), initial=0), strict=False):
                piece.use = Use.WRAP if piece.may_wrap and start not in ends else piece.use
        for one, other in (*pairwise(self.pieces), *pairwise(reversed(self.pieces))):
            if one.use == Use.BREAK and other.use is None and other.text.isspace():
                other.use = Use.BREAK

    def _with_carried_markup(self, place: str) -> tuple[str, dict[str, list[Piece]]]:
        alone, numbers = self._standalone_tags(), count()
        number_of: dict[Piece | None, int] = {}
        parts: list[str] = []
        markup: dict[str, list[Piece]] = {}
        last_use = None
        for piece in self._split_pieces():
            use = Use.BREAK if piece in alone else piece.use
            if use is None:
                parts.append(piece.text)
            elif use == last_use and use not in (Use.OPENS, Use.CLOSES):
                markup[parts[-1]].append(piece)
            else:
                number_of[piece] = number_of[piece.partner] if use == Use.CLOSES else next(numbers)
                if number_of[piece] >= MAX_CARRIED:
                    raise UserError(f"{place}: one paragraph has over {MAX_CARRIED:,} tags. Split it.")
                parts.append(encode_markup(use, number_of[piece]))
                markup[parts[-1]] = [piece]
            last_use = use
        return "".join(parts), markup

    def _split_pieces(self) -> Iterator[Piece]:
        """Yields the pieces, with a word for each character of prose, such as a font's symbol, that encodes markup."""
        for piece in self.pieces:
            if piece.use is None:
                yield from (Piece(x, Use.WORD if CARRIED.match(x) else None, x) for x in CARRIED.split(piece.text) if x)
            else:
                yield piece

    def _standalone_tags(self) -> set[Piece | None]:
        found: set[Piece | None] = set()
        depth = 0
        for piece in self.pieces:
            if piece.use == Use.OPENS and piece.may_stand_alone:
                depth += 1
            elif piece.partner and piece.partner.may_stand_alone:
                depth -= 1
                found |= {piece, piece.partner}
            elif not depth and any(map(str.isalpha, piece.text)):
                return set()
        return found


def joined(pieces: list[Piece], escaped: Callable[[str], str]) -> str:
    return "".join(escaped(piece.text) if piece.use is None else piece.moved or piece.raw for piece in pieces)


def _leading_space(pieces: list[Piece]) -> list[Piece]:
    """Returns the blank pieces at the start as markup, so that they keep their bytes and line breaks."""
    blank = takewhile(lambda piece: piece.use is None and not piece.text.strip(), pieces)
    return [Piece(piece.raw, Use.LONE, piece.text) for piece in blank]
