"""Sets a model's settings to one of its tasks, or to a user's template."""

from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config, TaskConfig
from attn_jax.config.templates import parse_prompt
from attn_jax.errors import UserError
from attn_jax.interop.generation import prompt_tasks, task_settings
from attn_jax.text.directions import set_to_task
from attn_jax.text.tokenizer import Tokenizer


def with_named_task(config: Config, tokenizer: Tokenizer, task: str | TaskConfig) -> Config:
    """A fine-tune's own tasks come before those in a published model's config.json."""
    own = {x.name: x for x in config.data.tasks or ()}
    if isinstance(task, TaskConfig) or task in own:
        return set_to_task(config, own[task] if isinstance(task, str) else task)
    if task not in (published := prompt_tasks(tokenizer.originals.get("config.json", {}))):
        names = ", ".join([*own, *published])
        raise UserError(f"this model has no task {task}. " + (f"Choose from {names}." if names else "Leave it out."))
    template, search = published[task]
    values = task_settings(tokenizer.originals, search) | {"data.answer": None}
    return with_prompt(with_values(config, values), template)


def with_prompt(config: Config, prompt: str) -> Config:
    values = {"data.prompt": parse_prompt(prompt).text, "data.is_translation": False, "decode.plain": True}
    return with_values(config, values)
