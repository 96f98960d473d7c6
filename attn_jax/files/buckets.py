"""Paths in Google Cloud Storage."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from etils.epath.gpath import PosixGPath

from attn_jax.errors import UserError

_TRANSIENT_STATUSES = {"408", "429", "500", "502", "503", "504"}


class BucketPath(PosixGPath):
    """An epath path without the habits that would harm a run: epath caches listings, treats `[` as a pattern, takes an
    outage for a missing file, and uploads a file whose writing failed. Every failure here is an `OSError`."""

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def iterdir(self) -> Iterator["BucketPath"]:
        with self._client() as client:
            found = {BucketPath(f"gs://{key}") for key in client.ls(str(self), detail=False)}
        # The Cloud console makes a folder as an empty object with the folder's own name.
        return iter(sorted(found - {self}))

    def mkdir(self, *_: Any, **__: Any) -> None:
        """Does nothing, since a folder in a bucket appears with its first file."""

    @contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        """Opens the object. A written object appears when it is closed, and not at all if the block fails."""
        with self._client() as client:
            file = client.open(str(self), mode)
            try:
                yield file
            except BaseException:
                file.closed = True  # or it would be uploaded as far as it got
                raise
            file.close()

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] if missing_ok else []), self._client() as client:
            client.rm_file(str(self))

    def _kind(self) -> str | None:
        try:
            with self._client() as client:
                return client.info(str(self))["type"]
        except FileNotFoundError:
            return None

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            client = _file_system()
        except ImportError:
            raise UserError(f"{self} needs a client for Google Cloud Storage. Run pip install gcsfs.") from None
        try:
            yield client
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except Exception as error:
            if _is_client_error(error):
                raise self._as_os_error(error) from None
            raise

    def _as_os_error(self, error: Exception) -> OSError:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        is_network = type(error).__module__.startswith(("aiohttp", "requests", "asyncio"))
        is_network |= type(error).__name__ in ("ChecksumError", "TimeoutError", "TransportError")
        if is_network or str(getattr(error, "code", "")) in _TRANSIENT_STATUSES:
            return ConnectionError(f"{self} is out of reach ({reason})")
        return PermissionError(f"{self} was refused ({reason}); `gcloud auth application-default login` signs in")


def _file_system() -> Any:
    import fsspec

    return fsspec.filesystem("gcs", use_listings_cache=False)  # or one host would never see another's files


def _is_client_error(error: Exception) -> bool:
    """Returns whether gcsfs raised `error`, not the caller's `with` block. gcsfs also raises built-in errors."""
    is_foreign = type(error).__module__.startswith(("gcsfs", "google", "aiohttp", "requests", "asyncio"))
    return is_foreign or isinstance(error, TimeoutError) or str(error).startswith(("Forbidden", "Bad Request"))
