"""Training speed: our real loop beside PyTorch's nn.Transformer, on the same sentences and model.

With train.init_from, a published model is fine-tuned, and the peers are transformers' own. So they are in pretraining.
"""

import argparse

from benchmarks.harness import results, workload
from benchmarks.harness.jobs import TrainingJob
from benchmarks.harness.turns import take_turns

PEERS = {
    "torch-eager": "benchmarks.harness.torch_training:eager",
    "torch-float32": "benchmarks.harness.torch_training:eager_in_float32",
    "torch-compile": "benchmarks.harness.torch_training:compiled",
}


def benchmark(arguments: argparse.Namespace, work: workload.Workload) -> None:
    from benchmarks.harness.ours import training_runtime

    runtime = training_runtime(work.config)
    on_gpu = runtime.devices[0].platform == "gpu"
    job = TrainingJob(work, arguments.steps or (50 if on_gpu else 15), on_gpu, runtime.precision)
    contestants = {
        results.MATRIX_PRODUCT: "benchmarks.harness.ours:matrix_product",
        results.OURS: "benchmarks.harness.ours:training",
    }
    contestants |= {name: f"benchmarks.harness.ours:training:{name}" for name in arguments.variants}
    records = take_turns(contestants | {name: PEERS[name] for name in arguments.peers}, job, arguments.rounds)
    setup = {
        "runtime": str(runtime),
        "text": work.text,
        "d_model": work.config.model.d_model,
        "vocab_size": work.tokenizer().vocab_size,
        "batch_tokens": work.config.train.batch_tokens,
        "rounds": arguments.rounds,
        "steps": job.steps,
    }
    results.report(records, setup, arguments.json)


if __name__ == "__main__":
    parser = workload.parser(__doc__, "multi30k", list(PEERS), with_variants=True)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, help="Timed updates a round (default: 15, or 50 on a GPU).")
    workload.run(parser, benchmark)
