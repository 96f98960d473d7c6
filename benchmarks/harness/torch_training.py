"""The same model and recipe in PyTorch, with length-bucketed batches that already lie on the device."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from attn_jax.batches.stream import Cursor
from attn_jax.config.schema import Config
from attn_jax.core.model.inspection import training_flops
from benchmarks.harness.jobs import LEAD_IN, TrainingJob
from benchmarks.harness.turns import Report, Turn

PAD = -100  # `cross_entropy` skips this target
_MOST_BATCHES = 500


class Batch(NamedTuple):
    source: torch.Tensor
    target: torch.Tensor
    source_tokens: int
    target_tokens: int


class Model(nn.Module):
    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        model, self.smoothing = config.model, config.train.label_smoothing
        self.embedding = nn.Embedding(vocab_size, model.d_model)
        nn.init.normal_(self.embedding.weight, std=model.d_model**-0.5)
        self.dropout = nn.Dropout(model.dropout)
        sizes = model.d_model, model.num_heads, model.encoder_layers, model.decoder_layers, model.d_ff
        self.stacks = nn.Transformer(*sizes, model.dropout, batch_first=True, norm_first=model.norm == "pre")
        if model.norm == "post":
            self.stacks.encoder.norm = self.stacks.decoder.norm = None
        # The paper has no dropout on attention weights or inside the feed-forward network.
        for module in self.stacks.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
        for layer in [*self.stacks.encoder.layers, *self.stacks.decoder.layers]:
            layer.dropout = nn.Identity()
        angles = torch.arange(config.data.max_length)[:, None] / 1e4 ** (
            torch.arange(0, model.d_model, 2) / model.d_model
        )
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1))

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """The mean loss. Target padding needs no mask, since it follows all that counts."""
        previous = nn.functional.pad(self.embedding(target[:, :-1].clamp(min=0)), (0, 0, 1, 0))
        x, y = (
            self.dropout(embedded * embedded.shape[-1] ** 0.5 + self.positions[: embedded.shape[1]])
            for embedded in (self.embedding(source.clamp(min=0)), previous)
        )
        future = nn.Transformer.generate_square_subsequent_mask(y.shape[1], y.device)
        padding = {"src_key_padding_mask": source == PAD, "memory_key_padding_mask": source == PAD}
        hidden = self.stacks(x, y, tgt_mask=future, tgt_is_causal=True, **padding)
        logits = nn.functional.linear(hidden.flatten(0, 1), self.embedding.weight)
        return nn.functional.cross_entropy(logits, target.flatten(), label_smoothing=self.smoothing)


class Published(nn.Module):
    """The parent of a fine-tune, or a T5 to pretrain, in transformers."""

    def __init__(self, config: Config, name: object) -> None:
        from transformers import AutoModelForSeq2SeqLM

        super().__init__()
        self.model = AutoModelForSeq2SeqLM.from_pretrained(str(name), dtype=torch.float32).train()
        for module in self.model.modules():  # our rates of dropout
            if isinstance(module, nn.Dropout):
                module.p = config.model.dropout
            if isinstance(getattr(module, "dropout", None), float) and "Attention" in type(module).__name__:
                module.dropout = config.model.attention_dropout

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return self.model(
            input_ids=source.clamp(min=0), attention_mask=source != PAD, labels=target, use_cache=False
        ).loss


def eager(job: TrainingJob, report: Report) -> int | None:
    return _train(job, report, use_compiler=False)


def eager_in_float32(job: TrainingJob, report: Report) -> int | None:
    return eager(job._replace(precision="float32"), report)


def compiled(job: TrainingJob, report: Report) -> int | None:
    return _train(job, report, use_compiler=True)


def _train(job: TrainingJob, report: Report, *, use_compiler: bool) -> int | None:
    config, device = job.workload.config, "cuda" if job.on_gpu else "cpu"
    vocab_size, train = job.workload.tokenizer().vocab_size, config.train
    is_exact = not job.on_gpu or config.runtime.precision == "float32"
    torch.set_float32_matmul_precision("highest" if is_exact else "high")  # as ours does
    torch.set_flush_denormal(True)  # as XLA does
    published = train.init_from or (config.data.noise_density and job.workload.folder / "untrained")
    model = (Published(config, published) if published else Model(config, vocab_size)).to(device)
    weights = list(model.parameters())
    ema = [weight.detach().clone() for weight in weights] if train.ema_decay else []
    optimizer = torch.optim.Adam(weights, 1e-4, (train.adam_beta1, train.adam_beta2), train.adam_epsilon, fused=True)
    forward = torch.compile(model, dynamic=True) if use_compiler else model

    def run(batches: list[Batch]) -> Turn:
        start = time.perf_counter()
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, enabled=job.precision != "float32"):
                loss = forward(batch.source, batch.target)
            loss.backward()
            if train.clip_norm:
                nn.utils.clip_grad_norm_(weights, train.clip_norm, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            if train.ema_decay:
                with torch.no_grad():
                    torch._foreach_lerp_(ema, weights, 1 - train.ema_decay)
        if not loss.isfinite():  # also waits for the device
            raise RuntimeError("PyTorch's loss is not finite")
        source, target = sum(b.source_tokens for b in batches), sum(b.target_tokens for b in batches)
        return Turn(target, time.perf_counter() - start, training_flops(config.model, vocab_size, source, target))

    batches = itertools.cycle(list((_our_batches if config.data.noise_density else _bucketed_batches)(job, device)))
    again = report(run(list(itertools.islice(batches, job.steps))))
    while again:
        run(list(itertools.islice(batches, LEAD_IN)))
        again = report(run(list(itertools.islice(batches, job.steps))))
    return torch.cuda.max_memory_allocated() if job.on_gpu else None


def _our_batches(job: TrainingJob, device: str) -> Iterator[Batch]:
    """The first batches of pretraining, without the padding that rounds their rows up."""
    for batch, _ in itertools.islice(job.workload.stream().epoch(Cursor()), _MOST_BATCHES):
        sides = (batch[side][:, : batch[2 + side][0].sum()] for side in (0, 1))
        source, target = (torch.tensor(side, device=device).long() for side in sides)
        yield Batch(source, target, source.numel(), target.numel())


def _bucketed_batches(job: TrainingJob, device: str) -> Iterator[Batch]:
    """Pairs of like lengths, with up to `batch_tokens` slots a side, in random order."""
    config, tokenizer = job.workload.config, job.workload.tokenizer()
    data = job.workload.data()
    text, pairs = data.text, data.tokens
    indices = np.flatnonzero(text.kept)
    source, target = (side.lengths[indices] + 1 for side in pairs)
    longer = np.maximum(source, target)
    buckets: list[list[int]] = [[]]
    for place in np.lexsort((source, target, longer)):
        if buckets[-1] and (len(buckets[-1]) + 1) * longer[place] > config.train.batch_tokens:
            buckets.append([])
        buckets[-1].append(indices[place])

    for number in np.random.default_rng(config.seed).permutation(len(buckets)):
        sides = []
        for side in pairs:
            members = np.array(buckets[number])
            lengths = side.lengths[members]
            rows = np.full((len(members), lengths.max() + 1), PAD)
            rows[np.arange(rows.shape[1]) < lengths[:, None]] = side.tokens(members)
            rows[np.arange(len(members)), lengths] = tokenizer.eos_id
            sides.append(torch.tensor(rows, device=device))
        yield Batch(sides[0], sides[1], *(int((rows != PAD).sum()) for rows in sides))
