"""Retries transient failures of a disk, a bucket or a download, with exponential backoff."""

import logging
from typing import Any, NoReturn

import tenacity

from attn_jax.errors import explained, may_pass

log = logging.getLogger(__name__)

_TRIES, _FIRST_PAUSE_SECONDS = 7, 0.5  # each pause is twice the last, which makes half a minute in all


def _give_up(state: Any) -> NoReturn:
    raise explained(state.outcome.exception()) from None


def _warn(state: Any) -> None:
    log.warning("%s; trying again in %g s", state.outcome.exception(), state.upcoming_sleep)


# Decorates a function that is safe to repeat.
retried = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: isinstance(error, OSError) and may_pass(error)),
    stop=tenacity.stop_after_attempt(_TRIES),
    wait=lambda state: _FIRST_PAUSE_SECONDS * 2 ** (state.attempt_number - 1),
    before_sleep=_warn,
    retry_error_callback=_give_up,
)
