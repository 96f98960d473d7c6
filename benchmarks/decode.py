"""Decoding speed beside transformers and CTranslate2.

The weights are random, and every output is forced to one length, unless --model names a trained model.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import attn_jax
from attn_jax.config.loading import with_values
from attn_jax.corpus.index import read_pairs
from attn_jax.errors import UserError
from benchmarks.harness import results, workload
from benchmarks.harness.jobs import DecodingJob
from benchmarks.harness.turns import take_turns

if TYPE_CHECKING:
    from attn_jax.core.seq2seq import Seq2Seq

PEERS = {
    "our-ctranslate2": "benchmarks.harness.peer_decoding:our_ctranslate2_engine",
    "transformers": "benchmarks.harness.peer_decoding:transformers",
    "ctranslate2": "benchmarks.harness.peer_decoding:ctranslate2",
    "ctranslate2-int8": "benchmarks.harness.peer_decoding:ctranslate2_int8",
}


def benchmark(arguments: argparse.Namespace, work: workload.Workload) -> None:
    from attn_jax.core.model.inspection import forward_flops
    from attn_jax.interop.opening import is_published, locate
    from benchmarks.harness.ours import one_device, read_to_decode

    if arguments.model and "transformers" in arguments.peers and not is_published(locate(arguments.model)):
        raise UserError("transformers is timed with random or published weights. Name the others with --peers.")
    model, length = (
        (arguments.model, None) if arguments.model else (_random_model(work, arguments.length), arguments.length)
    )
    saved = read_to_decode(model, work.config)
    work = work._replace(config=with_values(work.config, {"decode.beam_size": saved.config.decode.beam_size}))
    config, tokenizer, runtime = saved.config, saved.tokenizer, one_device(work.config)
    on_gpu = runtime.devices[0].platform == "gpu"
    # Ours would search equal lines only once.
    sources = list(dict.fromkeys(line.strip() for line, _ in read_pairs(work.selection().corpora) if line.strip()))
    sources = sources[: arguments.lines or (3003 if on_gpu else 500)]
    source_tokens = sum(len(ids) + 1 for ids in tokenizer.encode(sources))
    flops = (
        forward_flops(config.model, tokenizer.vocab_size, source_tokens, 0),
        forward_flops(config.model, tokenizer.vocab_size, 0, config.decode.beam_size),
    )
    ids = [[*own, tokenizer.eos_id] for own in tokenizer.encode(sources)]
    peer_batch = arguments.peer_batch or (512 if on_gpu else 32)
    job = DecodingJob(work, model, sources, length, peer_batch, on_gpu, runtime.precision, flops, ids)
    _convert(saved, job, arguments.peers)

    contestants = {
        results.MATRIX_PRODUCT: "benchmarks.harness.ours:matrix_product",
        results.OURS: "benchmarks.harness.ours:decoding",
    }
    contestants |= {name: f"benchmarks.harness.ours:decoding:{name}" for name in arguments.variants}
    records = take_turns(contestants | {name: PEERS[name] for name in arguments.peers}, job, arguments.rounds)
    setup = {
        "device": runtime.devices[0].device_kind,
        "precision": runtime.precision,
        "text": work.text,
        "lines": len(sources),
        "source_tokens": source_tokens,
        "output_length": job.length,
        "beam_size": config.decode.beam_size,
        "d_model": config.model.d_model,
        "vocab_size": tokenizer.vocab_size,
        "peer_batch": peer_batch,
        "rounds": arguments.rounds,
    }
    results.report(records, setup, arguments.json)


def _random_model(work: workload.Workload, length: int) -> Path:
    """One whose outputs never end before their limit."""
    import jax

    from attn_jax.core.model.inspection import init_params
    from attn_jax.storage.saved_model import make_seq2seq, write_model

    settings = {"model.output_bias": True, "decode.max_length": length, "decode.extra_length": length}
    config, tokenizer = with_values(work.config, settings), work.tokenizer()
    model = attn_jax.Transformer(config.model, tokenizer.vocab_size)
    params = init_params(model, jax.random.key(config.seed))
    params["bias"] = params["bias"].at[tokenizer.eos_id].set(-1e4)
    write_model(work.folder / "model", make_seq2seq(config, tokenizer, model, jax.device_get(params), "random"))
    return work.folder / "model"


def _convert(saved: "Seq2Seq", job: DecodingJob, peers: list[str]) -> None:
    """Here, so that the contestants' processes need no JAX."""
    from attn_jax.interop.to_ctranslate2 import export_ctranslate2

    for peer, precision in (("ctranslate2", "float32"), ("ctranslate2-int8", "int8")):
        if peer in peers:
            job.export(precision).mkdir()
            export_ctranslate2(saved, job.export(precision), precision)
    if "our-ctranslate2" in peers:
        attn_jax.load(job.model, "runtime.precision=int8", "runtime.engine=auto")


if __name__ == "__main__":
    parser = workload.parser(__doc__, "base", list(PEERS), with_variants=True)
    parser.add_argument("--model", metavar="MODEL", help="A trained or published one, with its own search settings.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lines", type=int, help="How many of the first lines (default: 500, or 3,003 on a GPU).")
    parser.add_argument("--length", type=int, default=30, help="Tokens in every output.")
    parser.add_argument("--peer-batch", type=int, help="Sentences in a peer's batch (default: 32, or 512 on a GPU).")
    workload.run(parser, benchmark)
