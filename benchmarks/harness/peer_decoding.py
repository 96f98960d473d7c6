"""The contestants that need no JAX, on batches sorted by length. The peers' outputs stay tokens."""

import json
import os
from typing import Any

import attn_jax
from benchmarks.harness.jobs import DecodingJob
from benchmarks.harness.turns import Report


def transformers(job: DecodingJob, report: Report) -> int | None:
    import torch
    from transformers import AutoModelForSeq2SeqLM

    device, beams = "cuda" if job.on_gpu else "cpu", job.workload.config.decode.beam_size
    model: Any = _random_marian(job) if job.length else AutoModelForSeq2SeqLM.from_pretrained(job.model)
    model = model.to(device, getattr(torch, job.precision)).eval()
    pad, eos = model.config.pad_token_id, model.config.eos_token_id

    @torch.inference_mode()
    def translate(_sources: list[str]) -> list[int]:
        rows, lengths = [torch.tensor(ids) for ids in sorted(job.source_ids, key=len, reverse=True)], []
        for first in range(0, len(rows), job.peer_batch):
            batch = torch.nn.utils.rnn.pad_sequence(rows[first : first + job.peer_batch], True, pad).to(device)
            options = {"min_new_tokens": job.length, "max_new_tokens": job.length or batch.shape[1] + 50}
            found = model.generate(batch, attention_mask=batch != pad, num_beams=beams, early_stopping=True, **options)
            lengths += [[*ids, eos].index(eos) for ids in found[:, 1:].tolist()]
        return lengths

    job.repeat(translate, report)
    return torch.cuda.max_memory_allocated() if job.on_gpu else None


def _random_marian(job: DecodingJob) -> Any:
    from transformers import MarianConfig, MarianMTModel

    config, tokenizer = job.workload.config, job.workload.tokenizer()
    pad, eos = 0, tokenizer.eos_id  # byte fallback leaves the unknown token's id free
    sizes = {"attention_heads": config.model.num_heads, "ffn_dim": config.model.d_ff}
    marian = MarianConfig(
        vocab_size=tokenizer.vocab_size,
        d_model=config.model.d_model,
        encoder_layers=config.model.encoder_layers,
        decoder_layers=config.model.decoder_layers,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        activation_function=config.model.activation,
        scale_embedding=True,
        pad_token_id=pad,
        decoder_start_token_id=pad,
        eos_token_id=eos,
        forced_eos_token_id=None,
    )
    return MarianMTModel(marian)


def ctranslate2(job: DecodingJob, report: Report) -> None:
    _bare_ctranslate2(job, report, job.precision)


def ctranslate2_int8(job: DecodingJob, report: Report) -> None:
    _bare_ctranslate2(job, report, "int8")


def our_ctranslate2_engine(job: DecodingJob, report: Report) -> None:
    job.repeat_from_text_to_text(attn_jax.load(job.model, "runtime.precision=int8", "runtime.engine=auto"), report)


def _bare_ctranslate2(job: DecodingJob, report: Report, precision: str) -> None:
    import ctranslate2

    folder = job.export("int8" if precision == "int8" else "float32")
    pieces = json.loads((folder / "shared_vocabulary.json").read_text("utf-8"))
    adds_eos = json.loads((folder / "config.json").read_text("utf-8"))["add_source_eos"]
    # On a CPU, a batch on each core beats all cores on one batch.
    threads = {} if job.on_gpu else {"inter_threads": os.cpu_count() or 1, "intra_threads": 1}
    translator = ctranslate2.Translator(str(folder), "cuda" if job.on_gpu else "cpu", compute_type=precision, **threads)
    lengths = {"min_decoding_length": job.length, "max_decoding_length": job.length} if job.length else {}

    def translate(_sources: list[str]) -> list[int]:
        found = translator.translate_batch(
            [[pieces[token] for token in (ids[:-1] if adds_eos else ids)] for ids in job.source_ids],
            max_batch_size=job.peer_batch,
            beam_size=job.workload.config.decode.beam_size,
            **lengths,
        )
        return [len(result.hypotheses[0]) for result in found]

    job.repeat(translate, report)
