"""The `attn-jax` command. Each sub-command imports JAX only when it runs, so help and `score` are quick."""

import sys
from collections.abc import Callable

import typer

from attn_jax.cli.commands.convert import export, import_model, save
from attn_jax.cli.commands.evaluate import compare, evaluate, runs, score
from attn_jax.cli.commands.train import corpus, info, prepare, train
from attn_jax.cli.commands.translate import attention, generate, rescore, serve, translate
from attn_jax.cli.log import flush_or_drop, say, set_up_logging
from attn_jax.cli.signals import handling_signals, watch_signals
from attn_jax.errors import UserError, explained

# Each command's function, and the example that its help starts with.
_COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "train": (train, "demo --run runs/demo"),
    "eval": (evaluate, "runs/demo --split valid"),
    "translate": (translate, "google-t5/t5-small --target-lang de --input a.md --output a.de.md"),
    "generate": (generate, "google-t5/t5-small --prompt 'summarize: {text}' --input a.jsonl"),
    "serve": (serve, "google-t5/t5-small --port 5000"),
    "score": (score, "--hypothesis mine.de --reference test.de"),
    "compare": (compare, "runs/first runs/second"),
    "runs": (runs, "runs"),
    "rescore": (rescore, "runs/demo --source a.en --target a.de"),
    "attention": (attention, "runs/demo --source 'The child sees a dog.'"),
    "corpus": (corpus, "pairs.xlsx --source-lang en --target-lang de"),
    "prepare": (prepare, "wmt14_ende_base"),
    "info": (info, "wmt14_ende_base --devices 8"),
    "save": (save, "runs/demo --checkpoint last --output models/last"),
    "import": (import_model, "google-t5/t5-small --target-lang de --output models/t5"),
    "export": (export, "runs/demo --format ctranslate2 --output served"),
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
        function, example = _COMMANDS[name]
        text = f"\b\nExample: attn-jax {name} {example}\n\n{function.__doc__}"  # \b keeps its line whole
        app.command(name, help=text, short_help=function.__doc__)(function)
    set_up_logging()
    with handling_signals():
        if (command or "".join(sys.argv[1:2])) not in ("train", "info"):  # which set up the allocator before any thread
            watch_signals()
        try:
            app()
        except (UserError, OSError) as error:  # no permission, a full disk: nothing that a traceback would help with
            named = explained(error)
            say(f"error: {named}")
            sys.exit(named.status)
        finally:
            flush_or_drop(sys.stdout)
            flush_or_drop(sys.stderr)
