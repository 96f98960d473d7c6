"""The `attn-jax` command. Each sub-command imports JAX only when it runs, so help and `score` are quick."""

import sys
from collections.abc import Callable

import typer

from attn_jax.cli.commands.compare import compare
from attn_jax.cli.commands.convert import export, import_model, save
from attn_jax.cli.commands.corpus import corpus, prepare
from attn_jax.cli.commands.evaluate import evaluate, score
from attn_jax.cli.commands.info import info
from attn_jax.cli.commands.runs import runs
from attn_jax.cli.commands.serve import serve
from attn_jax.cli.commands.train import train
from attn_jax.cli.commands.translate import attention, rescore, translate
from attn_jax.cli.log import flush_or_drop, say, set_up_logging
from attn_jax.cli.process import keep_freed_memory
from attn_jax.cli.signals import heeding_signals
from attn_jax.errors import UserError, explained

_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "translate": translate,
    "serve": serve,
    "score": score,
    "compare": compare,
    "runs": runs,
    "rescore": rescore,
    "attention": attention,
    "corpus": corpus,
    "prepare": prepare,
    "info": info,
    "save": save,
    "import": import_model,
    "export": export,
}


def main(command: str | None = None) -> None:
    """Runs the command line, or one `command` of it as a program of its own. A user's mistake exits with status 2."""
    app = typer.Typer(
        help='Train and use the Transformer of "Attention Is All You Need".',
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in [command] if command else _COMMANDS:
        app.command(name)(_COMMANDS[name])
    set_up_logging()
    if (command or "".join(sys.argv[1:2])) in ("train", "info"):  # info times training's step
        keep_freed_memory()  # here, as no thread has started yet
    with heeding_signals():
        try:
            app()
        except (UserError, OSError) as error:  # no permission, a full disk: nothing that a traceback would help with
            named = explained(error)
            say(f"error: {named}")
            sys.exit(named.status)
        finally:
            flush_or_drop(sys.stdout)
            flush_or_drop(sys.stderr)
