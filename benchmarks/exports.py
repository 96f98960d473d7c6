"""How closely a model's exports follow it: the same greedy translations, and their BLEU."""

import argparse
import tempfile
from pathlib import Path

import ctranslate2
import sentencepiece
import transformers

import attn_jax
from attn_jax.data.formats import read_columns
from attn_jax.data.formats.opening import one_file
from attn_jax.data.formats.sides import Request, Side
from attn_jax.evaluation.scores import Scorer
from attn_jax.interop.from_huggingface import import_model
from attn_jax.interop.to_ctranslate2 import export_ctranslate2
from attn_jax.interop.to_huggingface import export_huggingface
from attn_jax.storage.saved_model import write_model
from attn_jax.storage.weights import read_any
from benchmarks import results

_MAX_LENGTH, _BATCH = 128, 64
_GREEDY = "decode.beam_size=1", f"decode.max_length={_MAX_LENGTH}", f"decode.extra_length={_MAX_LENGTH}"


def in_transformers(folder: Path, sources: list[str]) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, found = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), []
    for first in range(0, len(sources), _BATCH):
        batch = tokenizer(sources[first : first + _BATCH], padding=True, return_tensors="pt")
        ids = model.generate(**batch, num_beams=1, max_length=1 + _MAX_LENGTH)
        found += tokenizer.batch_decode(ids, skip_special_tokens=True)
    return found


def in_ctranslate2(folder: Path, sources: list[str]) -> list[str]:
    source, target = (sentencepiece.SentencePieceProcessor(str(folder / f"{x}.spm")) for x in ("source", "target"))
    found = ctranslate2.Translator(str(folder)).translate_batch(
        source.encode(sources, out_type=str), beam_size=1, max_decoding_length=_MAX_LENGTH, max_batch_size=_BATCH
    )
    return [target.decode(result.hypotheses[0]).replace("▁", " ").strip() for result in found]


def benchmark(arguments: argparse.Namespace, scratch: Path) -> None:
    saved = read_any(arguments.model)
    sides = Side("source", saved.config.data.source_lang), Side("target", saved.config.data.target_lang)
    sources, references = read_columns([one_file(arguments.source), one_file(arguments.reference)], Request(sides))
    found = {"attn-jax": attn_jax.load(arguments.model, *_GREEDY).translate(sources, plain=True)}

    (folder := scratch / "huggingface").mkdir()
    export_huggingface(saved, folder)
    found["transformers"] = in_transformers(folder, sources)
    write_model(scratch / "back", import_model(str(folder)))
    found["imported again"] = attn_jax.load(scratch / "back", *_GREEDY).translate(sources, plain=True)
    for kind in ("float32", "int8"):
        (folder := scratch / kind).mkdir()
        export_ctranslate2(saved, folder, kind)
        found[f"ctranslate2 {kind}"] = in_ctranslate2(folder, sources)

    scorer, rows = Scorer([references], sides[1].language or ""), {}
    for name, lines in found.items():
        same = sum(ours == theirs for ours, theirs in zip(found["attn-jax"], lines, strict=True))
        rows[name] = {"same": same, "bleu": scorer.bleu(lines)}
        print(f"{name:<22}{same:,} of {len(lines):,} the same, BLEU {rows[name]['bleu']:.2f}")
    results.write_json({"sentences": len(sources), "results": rows}, arguments.json)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--source", required=True, metavar="FILE")
    parser.add_argument("--reference", required=True, metavar="FILE")
    parser.add_argument("--json", type=Path, metavar="FILE")
    with tempfile.TemporaryDirectory() as folder:
        try:
            benchmark(parser.parse_args(), Path(folder))
        except attn_jax.UserError as error:
            parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
