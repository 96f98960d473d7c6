"""A student in CTranslate2, with int8 and greedy search, beside its teacher in JAX: BLEU and speed."""

import argparse
from pathlib import Path
from statistics import median

import attn_jax
from attn_jax.cli.opening import open_translator
from attn_jax.cli.process import keep_freed_memory
from attn_jax.data.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.evaluation.evaluate import set_from_files
from benchmarks import results
from benchmarks.serving import batch_speeds

_FASTEST = ["runtime.engine=ctranslate2", "decode.beam_size=1"]


def benchmark(arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    translators = {
        "teacher, JAX": open_translator([arguments.teacher], [], None, None),
        "teacher, int8, greedy": open_translator([arguments.teacher], _FASTEST, None, None),
        "student, int8, greedy": open_translator([arguments.student], _FASTEST, None, None),
    }
    data = next(iter(translators.values())).config.data
    sides = Side("source", data.source_lang), Side("target", data.target_lang)
    test = set_from_files([arguments.source, arguments.reference], Request(sides))
    bleu = {name: attn_jax.evaluate(one, test.sources, test.references).bleu for name, one in translators.items()}
    speeds: dict[str, list[float]] = {name: [] for name in translators}
    for _ in range(arguments.rounds):
        for name, translator in translators.items():
            speeds[name] += batch_speeds(translator, test.sources, 1)
    return {name: {"bleu": bleu[name], "lines_per_second": median(speeds[name])} for name in translators}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher")
    parser.add_argument("student")
    parser.add_argument("--source", type=Path, required=True, metavar="FILE")
    parser.add_argument("--reference", type=Path, required=True, metavar="FILE")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    keep_freed_memory()
    try:
        rows = benchmark(arguments)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    teachers_speed = next(iter(rows.values()))["lines_per_second"]
    for name, row in rows.items():
        speed = row["lines_per_second"]
        print(f"{name:<24}BLEU {row['bleu']:.2f}{speed:>8,.0f} lines/s{speed / teachers_speed:>7.1f}x")
    results.write_json({"results": rows}, arguments.json)


if __name__ == "__main__":
    main()
