"""What a caller's own loop needs: text to batches, a loss of their own, saving, and scores."""

import itertools
import json
import threading
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sacrebleu

import attn_jax
from attn_jax.core.ops.loss import plain_smoothed_loss
from attn_jax.devices.runtime import _split
from attn_jax.translation.engines import jax_engine
from tests.helpers import assert_trees_close, read_lines, read_metrics, small_model
from tests.training.test_step import uneven_batch


@pytest.fixture(scope="module")
def config(tiny_words):
    return attn_jax.load_config("base", *tiny_words)


@pytest.fixture(scope="module")
def pairs(corpus):
    return list(zip(read_lines(corpus / "train.en"), read_lines(corpus / "train.de"), strict=True))


@pytest.fixture(scope="module")
def translator(finished_run):
    return attn_jax.load(finished_run)


def texts_of_an_epoch(data):
    found = []
    for batch, _ in itertools.takewhile(lambda item: item[1].epoch == 0, data.batches(devices=3)):
        assert len(batch.source) % 3 == 0
        for source, target, in_source, in_target in zip(*batch, strict=True):
            for segment in range(1, in_target.max() + 1):
                sides = source[in_source == segment], target[in_target == segment]
                assert all(ids[-1] == data.tokenizer.eos_id for ids in sides)
                found.append(tuple(data.tokenizer.decode(ids) for ids in sides))
    return Counter(found)


def test_an_epoch_holds_each_pair_or_line_once(config, pairs, caplog):
    data = attn_jax.prepare(config, iter([*pairs, ("", "Nichts."), ("word " * 40, "Wort")]))
    assert texts_of_an_epoch(data) == Counter(pairs) == texts_of_an_epoch(attn_jax.prepare(config))
    assert "1 of 402 pairs have an empty side" in caplog.text
    assert "1 of 401 texts are longer than data.max_length=16" in caplog.text
    lines = ["\ufeff" + pairs[0][1] + "\r\n", "\n", *(f"{target}\n" for _, target in pairs[1:])]
    assert texts_of_an_epoch(attn_jax.prepare(config, lines)) == Counter(("", target) for _, target in pairs)


def test_a_corpus_gives_the_runs_tokenizer_batches_and_sets(config, finished_run, corpus, tiny_words):
    data = attn_jax.prepare(config)
    assert data.tokenizer.pieces == attn_jax.load_tokenizer(finished_run).pieces
    assert np.count_nonzero(next(data.batches())[0].target_segments) == read_metrics(finished_run, "tokens")[1]
    assert [source for source, _ in data.test] == read_lines(corpus / "test.en")
    held_out = attn_jax.prepare(attn_jax.load_config("base", *tiny_words, "data.valid=null", "data.test=null"))
    assert held_out.valid
    assert not {*held_out.valid, *held_out.test} & set(texts_of_an_epoch(held_out))


def test_any_cursor_resumes_after_its_batch(config, pairs, tmp_path):
    data = attn_jax.prepare(config, pairs)
    stream = list(itertools.islice(data.batches(), 20))
    assert stream[-1][1].epoch > 1
    data.tokenizer.save(tmp_path / "pieces.model")
    again = attn_jax.prepare(config, pairs, tokenizer=attn_jax.load_tokenizer(str(tmp_path / "pieces.model")))
    for (_, cursor), (expected, _) in itertools.pairwise(stream):
        np.testing.assert_array_equal(next(again.batches(json.loads(json.dumps(cursor))))[0], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("corpus.tsv", "set data.train"),
        ([("a", "b"), ("c", float("nan"))], r"text\[1\] should be a string, but is nan"),
        ([("a", "b"), "cd"], r"text\[1\] should be a \(source, target\) pair"),
        (["", " "], "nothing to train on"),
        (["\udcff"], "not valid Unicode"),
    ],
)
def test_text_that_cannot_be_trained_on_is_named(config, text, message):
    with pytest.raises(attn_jax.UserError, match=message):
        attn_jax.prepare(config, text)


def focal_loss_and_two_terms(model, params, batch, key):
    log_probs, real = jax.nn.log_softmax(model.apply({"params": params}, *batch)), batch.target_segments != 0
    true = jnp.take_along_axis(log_probs, batch.target[..., None], axis=-1)[..., 0]
    terms = {"weights": 0.1 * jnp.square(params["embedding"]).sum(), "spread": log_probs.var(-1).mean(where=real)}
    return (-(1 - jnp.exp(true)) * true).mean(where=real), terms


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_users_loss_is_minimised_as_on_the_whole_batch_although_a_part_is_empty(devices):
    (model, params), batch = small_model(encoder_layers=1, decoder_layers=1), uneven_batch()
    config = attn_jax.load_config(
        "base", "train.adam_beta1=0", "train.warmup_steps=20"
    )  # the first moment is the gradient

    def total(params):
        main, terms = focal_loss_and_two_terms(model, params, attn_jax.Batch(*map(jnp.asarray, batch)), None)
        return main + sum(terms.values()), (main, terms)

    gradient, (main, terms) = jax.jit(jax.grad(total, has_aux=True))(params)
    update = partial(attn_jax.update, model=model, config=config, loss=focal_loss_and_two_terms, axis_name="d")
    state = attn_jax.initial_state(model, config, params)
    state, metrics = jax.pmap(update, "d", in_axes=(None, 0), out_axes=None)(
        state, _split(batch, devices, 4 // devices)
    )
    assert_trees_close(state.optimizer[1].mu, gradient, atol=1e-5)
    assert_trees_close(metrics.extra, terms, atol=0, rtol=1e-5)
    assert float(metrics.loss.smoothed) / 24 == pytest.approx(float(main), rel=1e-5)
    assert float(metrics.learning_rate) == pytest.approx(
        16**-0.5 * 20**-1.5
    )  # equation 3, by the model's width and not base's


def test_a_loss_that_is_no_mean_is_named():
    (model, params), config = small_model(), attn_jax.load_config("base")
    update = partial(attn_jax.update, model=model, config=config, loss=lambda *_: (1.0, {"each": jnp.ones(3)}))
    with pytest.raises(ValueError, match=r"The term each should be one number, but has the shape \(3,\)"):
        jax.eval_shape(lambda batch: update(attn_jax.initial_state(model, config, params), batch), uneven_batch())


def paper_plus_five(model, params, batch, key):
    options = {"smoothing": 0.1, "train": True, "rngs": {"dropout": key}, "method": "loss"}
    return model.apply({"params": params}, *batch, **options), {"five": 5.0}


def test_train_logs_extra_terms_apart_calls_back_in_this_thread_and_tests_at_the_end(
    config, finished_run, translator, corpus, tmp_path, caplog
):
    heard = []

    def callback(record):
        heard.append((record, threading.current_thread()))
        raise ConnectionError("the tracker is down")

    history = attn_jax.train(config, "train.test_at_end=true", run=tmp_path, loss=paper_plus_five, callback=callback)
    assert heard == [(record, threading.current_thread()) for record in history.records]
    assert caplog.text.count("the tracker is down") == 1
    assert history.curve("extra/five")[1] == pytest.approx(5)
    for name in ("loss", "valid_loss"):
        assert read_metrics(tmp_path, name) == pytest.approx(read_metrics(finished_run, name), rel=1e-3)
    expected = attn_jax.evaluate(translator, read_lines(corpus / "test.en"), read_lines(corpus / "test.de"))
    assert history.test.perplexity == pytest.approx(expected.perplexity, rel=1e-2)


@pytest.mark.parametrize("loss", [partial(attn_jax.smoothed_loss, chunk_tokens=4), plain_smoothed_loss, "r_drop"])
def test_nll_has_its_gradient(loss):
    rng = np.random.default_rng(0)
    arrays = [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in ((2, 5, 4), (7, 4), (7,))]
    targets, real = jnp.asarray(rng.integers(0, 7, (2, 5))), jnp.asarray(rng.random((2, 5)) < 0.7)

    def ours(hidden, embedding, bias):
        if loss == "r_drop":
            twice = (jnp.concatenate([x, x]) for x in (hidden, targets, real))
            return attn_jax.smoothed_loss(next(twice), embedding, *twice, r_drop=1.0, smoothing=0.2, bias=bias).nll
        return loss(hidden, embedding, targets, real, smoothing=0.2, bias=bias).nll

    def written_out(hidden, embedding, bias):
        return -(jax.nn.log_softmax(hidden @ embedding.T + bias) * jax.nn.one_hot(targets, 7)).sum(-1).sum(where=real)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*arrays) for f in (ours, written_out))
    assert_trees_close(found, expected, atol=1e-5)


def test_saved_weights_open_everywhere_and_replace_only_a_model(translator, finished_run, cli, tmp_path):
    line, config = (
        "The child sees a dog.",
        attn_jax.load_config("big", "decode.alpha=4", "decode.extra_length=4", "decode.batch_tokens=128"),
    )
    save = partial(attn_jax.save, model=translator.model, tokenizer=translator.tokenizer, config=config)
    save("models/mine", params=jax.tree.map(np.zeros_like, translator.params))
    save("models/mine", params=translator.params)
    assert cli("translate", "models/mine", stdin=line.encode())[1] == translator.translate(line) + "\n"
    assert cli("export", "models/mine", "--format", "ctranslate2", "--output", "out")[0] == 0
    assert attn_jax.load_tokenizer("models/mine").pieces == translator.tokenizer.pieces

    (tmp_path / "models/mine/notes.txt").touch()
    for folder, params, message in (
        ("models/mine", translator.params, "holds something other"),
        (finished_run, translator.params, "holds something other"),
        (finished_run / "model", translator.params, "belongs to the run"),
        ("new", translator.params | {"extra": np.ones(1)}, "do not fit the model, at extra"),
        ("new", jax.tree.map(lambda x: np.nan * np.array(x), translator.params), "not finite"),
    ):
        with pytest.raises(attn_jax.UserError, match=message):
            save(folder, params=params)
    assert not (tmp_path / "new").exists()


def test_evaluate_is_sacrebleu_on_the_translations(translator, corpus):
    sources, references = read_lines(corpus / "test.en"), read_lines(corpus / "test.de")
    translations = translator.translate(sources)
    near = [f"{line} ja" for line in translations]
    for given, sets in ((iter(near), [near]), ([references, near], [references, near])):
        scores = attn_jax.evaluate(translator, sources, given)
        assert 30 < scores.bleu == pytest.approx(sacrebleu.corpus_bleu(translations, sets).score)
        assert (scores.chrf, scores.translations) == (sacrebleu.corpus_chrf(translations, sets).score, translations)
    with pytest.raises(attn_jax.UserError, match="13 sources and 1 references"):
        attn_jax.evaluate(translator, sources, [[line] for line in references])


def test_scoring_does_not_warn_about_each_poor_translation(translator, caplog):
    sources = ["The child sees 918273 dogs."]
    attn_jax.evaluate(translator, sources, ["Das Kind sieht 918273 Hunde."])
    assert "line 1" not in caplog.text
    translator.translate(sources)
    assert "line 1" in caplog.text


def test_settings_hold_for_one_call(translator, finished_run, corpus):
    sources = read_lines(corpus / "test.en")
    usual, greedy = translator.n_best(sources, 1), attn_jax.load(finished_run, "decode.beam_size=1").n_best(sources, 1)
    assert translator.n_best(sources, 1, beam_size=1) == greedy != usual == translator.n_best(sources, 1)
    [plain] = translator.score("A dog.", "Ein Hund.", alpha=0)
    assert plain.score == plain.log_probability
    with pytest.raises(attn_jax.UserError, match=r"Did you mean decode.beam_size\?"):
        translator.translate(sources, beamsize=2)


@pytest.mark.parametrize(
    "texts", [[None], ["A dog.", float("nan")], None, b"A dog.", [["A dog."]], "\udcff", ["\udcff"]]
)
def test_what_is_not_text_is_named(translator, texts):
    for call in (translator.translate, partial(translator.score, targets="Ein Hund.")):
        with pytest.raises(attn_jax.UserError, match=r"^(texts|sources)\S* (should be a string|is not valid)"):
            call(texts)


def test_after_one_pair_and_many_scoring_any_number_compiles_nothing_new(translator, pairs, caplog):
    translator.score(*pairs[0])
    translator.score(*zip(*pairs[:30], strict=True))
    with jax.log_compiles():
        for count in range(2, 30, 3):
            translator.score(*zip(*pairs[:count], strict=True))
    assert "ompil" not in caplog.text


def test_batches_shrink_as_the_beam_grows(translator, monkeypatch):
    sizes = []

    def note(batch_tokens):
        sizes.append(batch_tokens)
        raise InterruptedError

    monkeypatch.setattr(jax_engine, "Batching", note)
    for n, beam_size in ((1, 1), (1, 4), (1, 64), (256, 4)):
        with pytest.raises(InterruptedError):
            translator.n_best(["A dog."], n, beam_size=beam_size, batch_tokens=2048)
    assert sizes == [2048, 2048, 128, 32]


def test_a_search_or_a_step_past_the_cache_is_refused():
    model, params = small_model(encoder_layers=1, decoder_layers=1)
    apply, tokens = partial(model.apply, {"params": params}), jnp.ones((1, 1), int)
    cache = jax.jit(partial(apply, beams=1, steps=2, method="start"))(tokens, tokens)

    def step(cache, tokens, parents):
        return jnp.zeros((1, 1, 3)), cache

    search = partial(attn_jax.greedy_search, step, max_length=9, eos_id=1)
    assert search(cache, jnp.array([2])).lengths == 2
    for call in (search, jax.jit(search), partial(attn_jax.beam_search, step, max_length=9, eos_id=1, beam_size=1)):
        with pytest.raises(Exception, match="may take 3 steps, but its cache has 2"):
            jax.block_until_ready(call(cache, jnp.array([3])))

    full = cache._replace(position=jnp.int32(2))
    with pytest.raises(ValueError, match="room for 2 steps"):
        apply(tokens, full, method="step")
    assert np.isnan(jax.jit(partial(apply, method="step"))(tokens, full)[0]).all()
