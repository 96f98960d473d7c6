"""Translated files, held in memory for a while."""

import asyncio
import re
import secrets
from pathlib import PurePath
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import Response

from attn_jax.serving.admission import Room

MINUTES_KEPT = 30
_MOST_BYTES = 2**29


class Downloads:
    def __init__(self, seconds_kept: float = 60 * MINUTES_KEPT) -> None:
        self._files: dict[str, bytes] = {}
        self._room, self._seconds_kept = Room(_MOST_BYTES), seconds_kept

    def add(self, content: bytes, uploaded_as: str, language: str) -> str:
        """Returns its name, which starts with 128 random bits."""
        self._room.take(len(content))
        path = PurePath(uploaded_as)
        name = f"{secrets.token_hex(16)}." + re.sub(r"[^\w.-]", "_", f"{path.stem[:80]}.{language}{path.suffix}")
        self._files[name] = content
        asyncio.get_running_loop().call_later(
            self._seconds_kept, lambda: self._room.give_back(len(self._files.pop(name)))
        )
        return name

    def response(self, name: str) -> Response:
        """Always to be saved, so that no uploaded page runs as one of this server's."""
        if name not in self._files:
            raise HTTPException(404, f"there is no such file. Each is deleted after {MINUTES_KEPT} minutes.")
        saved_as = quote(name.partition(".")[2])
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{saved_as}", "Cache-Control": "no-store"}
        return Response(
            self._files[name],
            headers=headers | {"X-Content-Type-Options": "nosniff"},
            media_type="application/octet-stream",
        )
