"""The errors that users see, and the rules for what a failure may do to a run."""

import errno
import functools
import importlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger(__name__)

TRY_AGAIN = 75  # EX_TEMPFAIL: the same command goes on from the last checkpoint
_DISK_FAILURES = {errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ENFILE, errno.ESTALE}
_NETWORK_FAILURES = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ENOTCONN}


class UserError(ValueError):
    """A mistake in the input, with its place and remedy. The command line prints it without a traceback."""

    status = 2  # of the command line


class DivergedError(UserError):
    """Training has stopped, because its loss is no longer finite."""


class DamagedError(UserError):
    """Something stored is not as it was written."""


class CacheError(UserError):
    """The cache cannot be written."""


class TemporaryError(UserError):
    """A disk, a bucket or the network has failed for now. The same command may work later."""

    status = TRY_AGAIN


def may_pass(error: OSError) -> bool:
    """Returns whether waiting might mend an error. A full disk or a missing permission needs a person."""
    if isinstance(error, BrokenPipeError):
        return False
    return isinstance(error, ConnectionError | TimeoutError) or error.errno in _DISK_FAILURES | _NETWORK_FAILURES


def explained(error: OSError | UserError) -> UserError:
    if isinstance(error, UserError):
        return error
    if may_pass(error):
        return TemporaryError(f"{error}. If that was a passing failure, the same command will go on.")
    return UserError(f"{error}. Check the path, its permissions and the free space.")


def require(module: str, purpose: str, extra: str) -> Any:
    """Imports a module that only one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs {module.partition('.')[0]}. Run pip install 'attn-jax[{extra}]'") from None


@contextmanager
def only_reporting(what: str) -> Iterator[None]:
    """Wraps a block that merely reports, so that its failure gets one warning and ends nothing else."""
    try:
        yield
    except (Exception, SystemExit) as error:  # Rich exits at a broken pipe
        _warn_once(f"{what} failed, which does the run no harm: {str(error).rstrip('.') or type(error).__name__}")


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def is_lack_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)))


@contextmanager
def explaining_lack_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if is_lack_of_memory(error):
            raise UserError(f"the device ran out of memory. {remedy}") from None
        raise
