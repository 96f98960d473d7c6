"""Accounts for a file's texts: each was translated, was kept on purpose, or is for a person to check."""

import logging
from collections import Counter
from collections.abc import Mapping

from attn_jax.translation.documents.document import Document
from attn_jax.translation.sentences.spans import without_markup

log = logging.getLogger(__name__)


class Review:
    """Counts the texts by status. Those with a reason become `entries` if `is_kept`, and else warnings."""

    def __init__(self, *, is_kept: bool) -> None:
        self.counts, self.entries, self._is_kept = Counter[str](), list[dict[str, str]](), is_kept

    def __str__(self) -> str:
        return "{translated:,} translated, {kept:,} kept on purpose, {check:,} to check".format_map(self.counts)

    def add(self, place: str, source: str, translation: str, reasons: list[str], status: str = "check") -> None:
        if translation == source and not reasons and any(map(str.isalpha, source)):
            status, reasons = "kept", ["it came back unchanged, as a name or an address does"]
        self.counts[status if reasons else "translated"] += bool(source.strip())
        if reasons and self._is_kept:
            texts = {"source": without_markup(source), "translation": without_markup(translation)}
            self.entries.append({"place": place, "status": status, "reason": "; ".join(reasons), **texts})
        elif status == "check":
            for reason in reasons:
                log.warning("%s: %s", place, reason)

    def add_document(self, document: Document, found: Mapping[str, str], reasons: Mapping[str, list[str]]) -> None:
        """Adds a document once it has been written with the translations that were `found`."""
        left = {text for _, text, _ in document.doubts}
        for text, place in document.places.items():
            if text not in left:
                self.add(place, text, found[text], reasons[text])
        self.counts["translated"] += len(document.looked_up)
        for status, notes in (("check", document.doubts), ("kept", document.kept)):
            for place, text, reason in dict.fromkeys(notes):
                self.add(place, text, text, [reason], status)
