"""What each contestant is asked to do."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from attn_jax.config.schema import SENTENCE_RULES
from attn_jax.translation.translator import Translator
from benchmarks.harness.turns import Report, Turn
from benchmarks.harness.workload import Workload

LEAD_IN = 2  # untimed steps at the start of each turn, which fill the queues and the caches


class TrainingJob(NamedTuple):
    workload: Workload
    steps: int
    on_gpu: bool
    precision: str
    trains: bool = True


class DecodingJob(NamedTuple):
    workload: Workload
    model: Path | str
    sources: list[str]
    length: int | None  # of every output, or None where the model ends them itself
    peer_batch: int
    on_gpu: bool
    precision: str
    flops: tuple[float, float]  # for all the sources, and for each output token
    source_ids: list[list[int]]  # with EOS, for the peers
    trains: bool = False

    def export(self, precision: str) -> Path:
        return self.workload.folder / f"ctranslate2-{precision}"

    def repeat(self, translate: Callable[[list[str]], list[int]], report: Report) -> None:
        """Times `translate`, which returns its outputs' lengths without EOS."""
        again = True
        while again:
            start = time.perf_counter()
            lengths = translate(self.sources)
            seconds = time.perf_counter() - start
            if self.length and lengths != [self.length] * len(self.sources):
                raise RuntimeError(f"outputs have {set(lengths)} tokens, not {self.length}")
            again = report(Turn(sum(lengths), seconds, self.flops[0] + self.flops[1] * sum(lengths)))

    def repeat_from_text_to_text(self, translator: Translator, report: Report) -> None:
        lengths: list[int] = []
        search = translator.engine.search

        def counted(*arguments: Any, **options: Any) -> Any:
            found = search(*arguments, **options)
            lengths.extend(len(best.ids) for best, *_ in found)
            return found

        translator.engine.search = counted  # type: ignore[method-assign]

        def translate(sources: list[str]) -> list[int]:
            lengths.clear()
            # A published model still needs its prefix, which `plain` would leave out.
            no_rules: Any = {"plain": True} if self.length else dict.fromkeys(SENTENCE_RULES, False)
            translator.translate(sources, **no_rules)  # whole lines, as the peers get them
            return lengths

        self.repeat(translate, report)
