"""One variant's trainings: short probes of the rate, then whole ones. Each is stored as it ends."""

import json
import logging
import math
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import attn_jax
from attn_jax.batches.training_data import TrainingData
from attn_jax.config.loading import as_flat_dict, with_values
from attn_jax.config.rules import OnResume
from attn_jax.config.schema import RULES, Config
from attn_jax.corpus.index import Pair, read_pairs
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.runtime import Runtime
from attn_jax.errors import UserError
from attn_jax.files.writing import write_text
from attn_jax.storage.saved_model import make_seq2seq
from attn_jax.training.compiled import for_training
from attn_jax.translation.engines.jax_engine import JaxEngine
from benchmarks.model.ablation_report import Result
from benchmarks.model.together import Trial, train_together

_CURVE_POINTS = 60
_PROBE_SHARE = 0.16  # of the updates

log = logging.getLogger("attn_jax.ablations")


def probe_losses(config: Config, data: TrainingData, rates: list[float], folder: Path) -> dict[float, float]:
    """For each rate that is tried, the loss over the last tenth of a short training with a schedule of its own."""
    steps = math.ceil(_PROBE_SHARE * config.train.last_step)
    warmup_steps = min(config.train.warmup_steps, math.ceil(steps / 2))
    short = with_values(config, {"train.steps": steps, "train.warmup_steps": warmup_steps})

    def losses_at(some: list[float]) -> dict[float, float]:
        probes = _results(short, data, [Trial(rate, 0) for rate in some], folder / "probes", sets={})
        return {probe["learning_rate"]: final_loss(probe["curve"]) for probe in probes}

    return downhill(sorted(rates), losses_at)


def downhill(rates: list[float], losses_at: Callable[[list[float]], dict[float, float]]) -> dict[float, float]:
    """Tries the middle two of the sorted rates, and then further ones until the best has had both its neighbours."""
    middle = len(rates) // 2
    wanted = rates[middle - 1 : middle + 1]
    losses: dict[float, float] = {}
    while wanted:
        losses |= losses_at(wanted)
        best = rates.index(best_rate(losses))
        wanted = [rate for rate in rates[max(0, best - 1) : best + 2] if rate not in losses]
    return losses


def best_rate(losses: dict[float, float]) -> float:
    """If all diverged, the lowest."""
    return min(losses, key=lambda rate: (losses[rate], rate))


def final_loss(curve: list[float]) -> float:
    loss = float(np.mean(curve[-math.ceil(len(curve) / 10) :]))
    return loss if math.isfinite(loss) else math.inf  # `min` could choose a NaN


def whole_trainings(config: Config, data: TrainingData, rate: float, seeds: int, folder: Path) -> list[Result]:
    """At least `seeds` of them: further seeds that are stored already count too."""
    while _path_of(Trial(rate, seeds), folder).exists():
        seeds += 1
    sets = {"valid": read_pairs(data.text.valid), "long": _too_long_to_train_on(data)}
    return _results(config, data, [Trial(rate, seed) for seed in range(seeds)], folder, sets)


def runtime_and_model(config: Config, data: TrainingData) -> tuple[Runtime, attn_jax.Transformer]:
    """As `train.py` would choose them for one device."""
    runtime = choose_runtime(config.runtime, config.model, jax.local_devices()[:1], train=True)
    model = for_training(attn_jax.Transformer(config.model, data.tokenizer.vocab_size), config, runtime)
    return runtime, model.clone(backend=runtime.training_backend)


def _results(
    config: Config, data: TrainingData, trials: list[Trial], folder: Path, sets: dict[str, list[Pair]]
) -> list[Result]:
    settings = {
        key: str(value) for key, value in as_flat_dict(config).items() if RULES[key].on_resume is not OnResume.EACH_HOST
    }
    paths = {trial: _path_of(trial, folder) for trial in trials}
    stored = {trial: json.loads(path.read_bytes()) for trial, path in paths.items() if path.exists()}
    for trial, result in stored.items():
        if changed := [key for key, value in result.pop("settings").items() if settings.get(key) != value]:
            raise UserError(f"{paths[trial]} was measured with another {changed[0]}. Give --output a new folder.")

    runtime, model = runtime_and_model(config, data)
    config = with_values(config, {"runtime.loss_chunk_tokens": runtime.loss_chunk_tokens})  # as `train.py` chunks it
    missing = [trial for trial in trials if trial not in stored]
    folder.mkdir(parents=True, exist_ok=True)
    while missing:
        at_once = 1 if runtime.on_cpu else len(missing)
        group, missing = missing[:at_once], missing[at_once:]
        log.info("== %s: %s", folder, ", ".join(paths[trial].stem for trial in group))
        trained = train_together(model, config, data.stream(config), group)
        for trial, (weights, losses) in zip(group, trained, strict=True):
            engine = JaxEngine([make_seq2seq(config, data.tokenizer, model, weights)], config, runtime)
            translator = attn_jax.Translator.with_engine(engine)
            scores = {name: _plain_scores(translator, pairs) for name, pairs in sets.items() if pairs}
            curve = [float(part.mean()) for part in np.array_split(losses, min(_CURVE_POINTS, len(losses)))]
            stored[trial] = trial._asdict() | scores | {"steps": len(losses), "curve": curve}
            write_text(paths[trial], json.dumps(stored[trial] | {"settings": settings}) + "\n")
    return [stored[trial] for trial in trials]


def _path_of(trial: Trial, folder: Path) -> Path:
    return folder / f"rate-{trial.learning_rate:g}-seed-{trial.seed}.json"


def _too_long_to_train_on(data: TrainingData) -> list[Pair]:
    """The training pairs that were dropped for having a side up to twice as long as `data.max_length` allows."""
    longer, limit = np.maximum(data.tokens.source.lengths, data.tokens.target.lengths), data.text.config.max_length
    chosen = (limit <= longer) & (longer < 2 * limit)
    return list(data.text.pairs(chosen)) if chosen.any() else []


def _plain_scores(translator: attn_jax.Translator, pairs: list[Pair]) -> dict[str, float]:
    """Of the model alone: each line is translated whole, as it stands."""
    sources, references = zip(*pairs, strict=True)
    scores = attn_jax.evaluate(translator, sources, references, plain=True)
    return {"bleu": scores.bleu, "perplexity": scores.perplexity, "pairs": len(pairs)}
