"""Downloads the files of public data sets, and resumes a download that breaks off."""

import hashlib
import logging
from pathlib import Path

from attn_jax.errors import UserError
from attn_jax.files.locks import system_lock
from attn_jax.files.retrying import retried
from attn_jax.files.writing import partial_suffix
from attn_jax.progress import Progress

log = logging.getLogger(__name__)

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 60


def downloaded(url: str, sha256: str | None, folder: Path, *, is_cache: bool = False) -> Path:
    """Returns the file's path in `folder`, after downloading and checking it. A user's own copy is not checked."""
    path = folder / url.rpartition("/")[2]

    def is_there() -> bool:
        return path.is_file() and (not is_cache or _has_checksum(path, sha256))

    if is_there():
        return path
    remedy = f"Fetch {url} into that folder, or set data.dir to a folder that has it."
    folder.mkdir(parents=True, exist_ok=True)
    with system_lock(folder / ".lock", wait_for=f"downloading to {folder}"):
        if is_there():
            return path
        if path.exists():
            log.warning("%s is damaged, and is being fetched again", path)
        log.info("downloading %s to %s", path.name, folder)
        if not sha256:
            log.warning("no checksum is published for %s, so only its length is checked", path.name)
        partial = path.with_name(f".{path.name}{partial_suffix()}")
        if failure := _fetch_with_retries(url, partial):
            raise UserError(f"{path} is missing, and its download failed ({failure}). {remedy}")
        if not _has_checksum(partial, sha256):
            partial.unlink()
            raise UserError(f"{path} is missing, and its download had the wrong checksum. {remedy}")
        partial.replace(path)
    return path


@retried
def _fetch_with_retries(url: str, partial: Path) -> str:
    """Returns "" once `partial` is complete, or the reason for a failure that a retry would not mend."""
    import requests  # slow to import, and most starts have their files

    while True:
        before = _size(partial)
        try:
            _resume_download(url, partial)
            return ""
        except requests.RequestException as error:
            status = error.response.status_code if error.response is not None else None
            reason = f"HTTP {status}" if status else type(error).__name__
        is_transient = status in _TRANSIENT_STATUSES if status else partial.exists()  # so it has answered before
        if not is_transient:
            return reason
        if _size(partial) <= before:  # only a try that brings nothing new counts as failed
            raise ConnectionError(f"the download of {url} broke off at {_size(partial) / 1e6:.0f} MB ({reason})")


def _resume_download(url: str, partial: Path) -> None:
    import requests

    start = _size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if response.status_code == 416:  # nothing lies past our end
            if response.headers.get("Content-Range") != f"bytes */{start}":
                partial.unlink()
                _resume_download(url, partial)
            return
        response.raise_for_status()
        if response.status_code != 206:  # this server sends only whole files
            start = 0
        total = start + int(response.headers.get("Content-Length", 0))
        with partial.open("ab" if start else "wb") as file, Progress("kB", total // 1000, start // 1000) as progress:
            for block in response.iter_content(2**16):  # which raises if fewer bytes come than were promised
                file.write(block)
                progress.update(file.tell() // 1000, "downloaded")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _has_checksum(path: Path, sha256: str | None) -> bool:
    with path.open("rb") as file:
        return not sha256 or hashlib.file_digest(file, "sha256").hexdigest() == sha256
