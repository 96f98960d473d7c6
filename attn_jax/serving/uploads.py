"""Takes an uploaded file through the same steps as `attn-jax translate`, with its progress and a way to stop."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from starlette.exceptions import HTTPException

from attn_jax.errors import UserError
from attn_jax.serving.directions import real_code
from attn_jax.serving.requests import Fields, Upload
from attn_jax.serving.sharing import GoneError
from attn_jax.translation.documents.document import Document
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.kinds import KINDS, kind_of
from attn_jax.translation.documents.review import Review
from attn_jax.translation.documents.translating import Work
from attn_jax.translation.sentences.pipeline import Translation

SUFFIXES = [suffix for kind in KINDS.values() for suffix in kind.suffixes]
_CHARACTERS_AT_ONCE = 8000  # enough to fill the engine, and few enough for the progress to move


class FileTask:
    """The work on one file. `read` and `translate` run in a thread, while the server may read `progress` or `stop`."""

    def __init__(self, upload: Upload, fields: Fields, most_characters: int) -> None:
        if not (kind := kind_of(upload.name, PurePath(upload.name).suffix.lower())):
            raise UserError(f"the file's format is not supported. Send one of {' '.join(SUFFIXES)}")
        self._upload, self._kind, self._fields, self._most_characters = upload, kind, fields, most_characters
        self._review, self._is_stopped = Review(is_kept=True), False  # one that keeps its entries logs no text
        self.progress: dict[str, int] = {}

    def read(self, source_lang: str) -> Document:
        (name, content), fields = self._upload, self._fields
        job = Job(name, real_code(source_lang), real_code(fields.target or ""), fields.column)
        document = Document(content, self._kind, job, fields.encoding)
        if sum(map(len, document.places)) > self._most_characters:
            raise HTTPException(413, f"a file may have {self._most_characters:,} characters to translate. Split it.")
        return document

    def translate(self, document: Document, n_best: Callable[..., Any] | None) -> bytes:
        """Returns the translated file. Without `n_best`, each text stays as it is."""

        def on_progress(done: int) -> None:
            if self._is_stopped:
                raise GoneError
            self.progress = {"done": done, "total": len(document.places)}

        on_progress(0)
        return Work(n_best or _unchanged, self._review).document(document, on_progress, _CHARACTERS_AT_ONCE)

    def stop(self) -> None:
        self._is_stopped = True

    def report(self) -> dict[str, Any]:
        """Returns the keys that the answer has beside LibreTranslate's."""
        entries = [entry for entry in self._review.entries if entry["status"] == "check"]
        return {
            "counts": {status: self._review.counts[status] for status in ("translated", "kept", "check")},
            "toCheck": [{key: entry[key] for key in ("place", "reason", "source", "translation")} for entry in entries],
        }


def _unchanged(texts: list[str], **_: Any) -> list[list[Translation]]:
    return [[Translation(text, 0.0)] for text in texts]
