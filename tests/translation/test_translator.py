import json
import os
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attn_jax
from attn_jax.config.schema import DecodeConfig
from attn_jax.core import generation
from attn_jax.devices.runtime import OverRows
from attn_jax.errors import UserError
from attn_jax.translation.engines.batching import Batching
from attn_jax.translation.engines.engine import encode_pairs
from tests.helpers import read_lines


@pytest.fixture(scope="module")
def translator(finished_run):
    return attn_jax.load(finished_run)


@pytest.fixture(scope="module")
def sources(corpus):
    return list(read_lines(corpus / "test.en"))


@pytest.fixture(scope="module")
def log_probs(translator):
    """The full, uncached pass over one pair of id lists: log-probabilities at each target position."""
    apply = jax.jit(lambda *batch: jax.nn.log_softmax(translator.model.apply({"params": translator.params}, *batch)))

    def log_probs(source, target):
        tokens = [np.pad(ids, (0, 48 - len(ids)))[None].astype(np.int32) for ids in (source, target)]
        segments = [(np.arange(48)[None] < len(ids)).astype(np.int32) for ids in (source, target)]
        return np.array(apply(*tokens, *segments))[0, : len(target)]

    return log_probs


def test_greedy_translation_is_the_argmax_of_the_full_pass(finished_run, sources, log_probs):
    greedy = attn_jax.load(finished_run, "decode.beam_size=1")
    tokenizer, eos = greedy.tokenizer, greedy.tokenizer.eos_id
    for ids, [found] in zip(
        tokenizer.encode(sources), greedy.n_best(sources, 1, plain=True, min_length=1), strict=True
    ):
        target, total = [], 0.0
        while eos not in target and len(target) < len(ids) + 1 + 4:
            scores = log_probs([*ids, eos], [*target, 0])[-1]
            scores[eos] -= 0 if target else np.inf
            target, total = [*target, int(scores.argmax())], total + scores.max()
        assert found.text == tokenizer.decode(target)
        assert found.score == pytest.approx(total / ((5 + len(target)) / 6) ** 4, abs=1e-4)


def test_the_loss_counts_each_of_13_pairs_once_on_4_devices(translator, corpus, sources, log_probs):
    targets, tokenizer = list(read_lines(corpus / "test.de")), translator.tokenizer
    with_eos = ([[*ids, tokenizer.eos_id] for ids in tokenizer.encode(side)] for side in (sources, targets))
    rows = [(row[token], row.mean()) for s, t in zip(*with_eos, strict=True) for row, token in zip(log_probs(s, t), t)]  # noqa: B905
    chosen, uniform = np.mean(rows, axis=0)
    found = translator.engine.likelihoods(encode_pairs(sources, targets, tokenizer, 100, "pairs"), 128)
    assert (found.loss(), found.loss(0.3)) == pytest.approx((-chosen, -0.7 * chosen - 0.3 * uniform), rel=1e-4)


def test_a_sentence_is_translated_the_same_alone_and_among_others(translator, sources):
    lines = ["", *sources, "  ", "Hi"]
    together = translator.n_best(lines, 3)
    assert len({best[0].score for best in together}) > 10
    for line, found in zip(lines, together, strict=True):
        [alone] = translator.n_best([line], 3)
        assert [x.text for x in found] == [x.text for x in alone]
        assert [x.score for x in found] == pytest.approx([x.score for x in alone], abs=1e-4)
        assert bool(found[0].text.strip()) == bool(line.strip())
    assert translator.translate(lines) == [best[0].text for best in together]
    assert translator.translate([]) == []


@pytest.mark.parametrize("beam", [1, 4])
def test_a_model_that_only_wants_to_say_nothing_still_says_something(finished_run, sources, beam):
    translator = attn_jax.load(finished_run, f"decode.beam_size={beam}")
    params, blank = jax.tree.map(np.array, translator.params), translator.tokenizer.blank_ids
    last_norm = params["decoder"]["layers_0"]["feed_forward_norm"]["norm"]
    last_norm["scale"][:], last_norm["bias"][:] = 0, 1
    params["embedding"][blank], params["embedding"][translator.tokenizer.eos_id] = 1, 2
    translator.engine.params = params
    assert all(translator.translate(sources))


def test_a_very_long_line_is_translated_in_parts_with_a_warning(translator, sources, caplog):
    part = " ".join(["sees"] * 12)
    assert len(translator.tokenizer.encode([part])[0]) == 12
    first, long, last = translator.translate([sources[0], ", ".join([part] * 256) + ",", sources[1]])
    assert [first, long, last] == [
        " ".join(n * translator.translate([x])) for x, n in ((sources[0], 1), (f"{part},", 256), (sources[1], 1))
    ]
    assert "line 2: a sentence has more than" in caplog.text


def test_a_line_beyond_the_training_lengths_is_split_at_sentence_ends(finished_run, sources, caplog):
    translator = attn_jax.load(finished_run / "model")
    assert translator.config.decode.split_above == 15  # data.max_length, since the corpus has longer sentences
    assert translator.translate(" ".join(sources[:5]), split_sentences=False) == " ".join(
        translator.translate(sources[:5])
    )
    assert "more than decode.split_above=15 tokens, so the text was translated in" in caplog.text


def test_large_batches_whose_stragglers_get_a_larger_cache_give_the_same(translator, finished_run, corpus, monkeypatch):
    monkeypatch.setattr(generation, "_MANY_ROWS", 0)
    monkeypatch.setattr(generation, "_THEIR_EXTRA_STEPS", -28)  # so the first cache is full after 4 of about 10 steps
    sources = list(read_lines(corpus / "train.en"))[:60]
    found = attn_jax.load(finished_run, "decode.batch_tokens=512").n_best(sources, 3)
    for thinned, whole in zip(found, translator.n_best(sources, 3), strict=True):
        assert len(translator.tokenizer.encode([thinned[0].text])[0]) > 4
        assert [x.text for x in thinned] == [x.text for x in whole]
        assert [x.score for x in thinned] == pytest.approx([x.score for x in whole], abs=1e-4)


def test_max_length_caps_a_translation(translator, finished_run, sources):
    capped = attn_jax.load(finished_run, "decode.beam_size=1", "decode.max_length=2").translate(sources)
    assert (
        max(len(text.split()) for text in capped)
        <= 2
        < max(len(text.split()) for text in translator.translate(sources))
    )


def test_a_second_load_and_call_compile_nothing(translator, finished_run, sources, caplog):
    translator.translate(sources)
    again = attn_jax.load(finished_run)
    with jax.log_compiles():
        again.translate(sources[2:])
        jax.jit(lambda x: x)(np.zeros(1))  # shows that compiling is seen
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1


@pytest.mark.parametrize("seed", range(5))
def test_each_sentence_gets_its_own_row_back_from_a_few_shapes(translator, seed):
    rng, shapes = np.random.default_rng(seed), []

    def echo(_members, batch, seeds):
        shapes.append(batch.source.shape)
        return batch.source, batch.source_segments, seeds

    sentences = [[index + 2] * rng.integers(1, 200) for index in range(rng.integers(1, 300))]
    rows = translator.engine._map(echo, Batching(512), sentences, seeds=range(len(sentences)))
    found = [(tokens[segments != 0].tolist(), int(seed)) for tokens, segments, seed in rows]
    assert found == [(ids, index) for index, ids in enumerate(sentences)]
    assert (len(shapes) <= 5, max(map(np.prod, shapes)) <= 512) == (True, True)


@pytest.mark.parametrize("batch_tokens", [64, 2048, 16_384])
def test_every_batch_has_one_of_the_stated_shapes(batch_tokens):
    batching = Batching(batch_tokens)
    seen = {batching.shape(count, longest) for count in range(1, 600) for longest in range(1, 129)}
    assert seen == set(batching.shapes(128))
    assert len(seen) <= 9


def test_after_warming_up_no_text_compiles(finished_run, sources, caplog):
    translator = attn_jax.load(finished_run, "decode.beam_size=2", "decode.split_above=40", "decode.batch_tokens=576")
    translator.warm_up()
    long = " ".join(["sees"] * 39)
    with jax.log_compiles():
        for texts in (sources[:1], sources, sources * 9, [long], [f"<b>sees</b> {long} {{name}}"] * 70):
            assert all(translator.translate(texts))
        jax.jit(lambda x: x)(np.zeros(1))  # shows that compiling is seen
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1


def test_warming_up_leaves_the_first_call_of_pmap_alone(translator, monkeypatch):
    events, another_began = [], threading.Event()

    def start(*_):
        events.append("began")
        if len(events) == 1:
            another_began.wait(0.2)
        another_began.set()
        events.append("ended")
        return lambda: None

    monkeypatch.setattr(OverRows, "start", start)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    translator.engine.warm_up(DecodeConfig(plain=True), longest=100, forced=())
    assert events[:3] == ["began", "ended", "began"]


def test_a_saved_model_stands_alone(translator, finished_run, sources, tmp_path, monkeypatch):
    shutil.copytree(finished_run / "model", tmp_path / "moved")
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / "no-cache"))
    monkeypatch.chdir(tmp_path)
    moved = attn_jax.load("moved")
    assert moved.translate(sources) == translator.translate(sources)
    assert moved.model.apply({"params": moved.params}, jnp.ones((1, 3), int), jnp.ones((1, 2), int)).shape[:2] == (1, 2)
    assert str(finished_run.parents[1]) not in (tmp_path / "moved/model.json").read_text()


def change_settings(content):
    manifest = json.loads(content)
    manifest["settings"]["model"]["d_ff"] += 1
    return json.dumps(manifest).encode()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.npz", lambda content: content[:-100], "weights.npz is missing or damaged"),
        ("tokenizer.model", lambda content: content.replace(b"Lehrer", b"Lehrex"), "is not the vocabulary"),
        ("model.json", lambda content: content[:50], "model.json is damaged"),
        ("model.json", change_settings, "does not fit the settings in model.json, at decoder/layers_0/feed_forward"),
    ],
)
def test_a_damaged_model_is_refused_by_name(finished_run, tmp_path, name, change, message):
    folder = shutil.copytree(finished_run / "model", tmp_path / "model")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        attn_jax.load(folder)
