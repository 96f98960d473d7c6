"""The pure functions and modules in a caller's own JAX code."""

import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy.special import log_softmax, softmax

import attn_jax
from tests.helpers import VOCAB, assert_trees_close, nnx_or_skip, random_rows, small_model

MODEL, PARAMS = small_model(encoder_layers=1, decoder_layers=1)
SIZES, ROWS, WHOLE = MODEL.config, PartitionSpec("rows"), PartitionSpec()


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def packed(seed=0):
    rng = np.random.default_rng(seed)
    source, source_segments = random_rows(rng, [[4, 4], [2], [3, 3], [8]], 8)
    target, target_segments = random_rows(rng, [[5, 3], [1], [2, 4], [2]], 8)
    return attn_jax.Batch(source, target, source_segments, target_segments)


def sharded(function, in_specs, out_specs, **options):
    mesh = Mesh(np.array(jax.devices()[:2]), ("rows",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options))


def halves(tree):
    return jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), tree)


def by_halves(transform, function, shared, rows):
    """`function(shared, rows)` under a transform that gives each of two halves of the rows to it."""
    if transform == "shard_map":
        return sharded(function, (WHOLE, ROWS), ROWS)(shared, rows)
    mapped = jax.pmap(function, in_axes=(None, 0)) if transform == "pmap" else jax.jit(jax.vmap(function, (None, 0)))
    return jax.tree.map(lambda x: np.concatenate(np.asarray(x)), mapped(shared, halves(rows)))


def functions(embedding, batch):
    segments = batch.source_segments
    x = attn_jax.merge(embedding[batch.source], attn_jax.sinusoids(8, 16)[attn_jax.segment_positions(segments)])
    heads, mask = x.reshape(-1, 8, 2, 8), attn_jax.segment_mask(segments, segments, causal=True)
    x = attn_jax.attention(heads, heads, heads, mask).reshape(x.shape)
    first_key = attn_jax.attention_weights(heads, heads, mask)[..., 0].sum((1, 2))
    loss = attn_jax.smoothed_loss(x, embedding, batch.target, segments != 0, smoothing=0.1, chunk_tokens=8)
    return first_key + loss.smoothed / len(x)


def modules(params, batch):
    loss = MODEL.clone(remat=True).apply({"params": params}, *batch, smoothing=0.1, method="loss")
    return jnp.full(len(batch.source), loss.smoothed / len(batch.source))


@pytest.mark.parametrize("transform", ["vmap", "pmap", "shard_map"])
@pytest.mark.parametrize(
    ("function", "shared"), [(functions, PARAMS["embedding"]), (modules, PARAMS)], ids=["ops", "model"]
)
def test_values_and_gradients_under_a_transform_are_those_of_the_whole_batch(function, shared, transform):
    def total(shared):
        if transform == "shard_map":
            return sharded(function, (WHOLE, ROWS), ROWS)(shared, packed()).sum()
        return jax.vmap(function, (None, 0))(shared, halves(packed())).sum()

    if transform == "pmap":
        each = jax.pmap(jax.value_and_grad(lambda *x: function(*x).sum()), in_axes=(None, 0))(shared, halves(packed()))
        found = jax.tree.map(lambda x: np.sum(np.asarray(x), 0), each)
    else:
        found = jax.jit(jax.value_and_grad(total))(shared)
    expected = jax.jit(jax.value_and_grad(lambda shared: function(shared, packed()).sum()))(shared)
    assert_trees_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("transform", ["jit", "vmap", "pmap", "shard_map", "unchecked shard_map"])
def test_the_update_is_that_of_optax_on_the_mean_loss_however_the_caller_spreads_it(transform):
    # With so large an epsilon, Adam's step shows the gradient's size, which a sum taken twice would double.
    config = attn_jax.load_config("base", "train.adam_epsilon=1", "train.warmup_steps=1", "train.learning_rate=0.5")
    state, batch = attn_jax.initial_state(MODEL, config, PARAMS), packed()
    update = partial(attn_jax.update, model=MODEL, config=config, axis_name=None if transform == "jit" else "rows")
    if transform == "jit":
        after, metrics = jax.jit(update)(state, batch)
    elif "shard_map" in transform:  # in two micro-batches of two rows
        spread = sharded(update, (WHOLE, PartitionSpec(None, "rows")), WHOLE, check_vma=transform == "shard_map")
        after, metrics = spread(state, halves(batch))
    else:
        spread = getattr(jax, transform)(update, axis_name="rows", in_axes=(None, 0), out_axes=None)
        after, metrics = (jax.jit(spread) if transform == "vmap" else spread)(state, halves(batch))

    def mean_loss(params):
        labels = optax.smooth_labels(jax.nn.one_hot(batch.target, VOCAB), 0.1)
        losses = optax.softmax_cross_entropy(MODEL.apply({"params": params}, *batch), labels)
        return losses.mean(where=batch.target_segments > 0)

    loss, gradient = jax.device_get(jax.jit(jax.value_and_grad(mean_loss))(PARAMS))
    assert metrics.loss.smoothed / int(metrics.loss.tokens) == pytest.approx(loss, rel=1e-5)
    expected = jax.tree.map(lambda x, g: np.asarray(x) - 0.5 * g / (np.abs(g) + 1), PARAMS, gradient)
    assert_trees_close(after.params, expected, atol=1e-5)
    assert metrics.learning_rate == jax.jit(partial(attn_jax.learning_rate, config))(1) == 0.5


@pytest.mark.parametrize("backend", ["xla", "plain"])
@pytest.mark.parametrize("shape", [(3, 5), (1, 5), (2, 3, 5), (2, 1, 5), (2, 4, 3, 5), (1, 4, 3, 5), (2, 1, 1, 5)])
def test_attention_takes_ordinary_masks(shape, backend):
    q, k, v = normal(2, 3, 4, 8), normal(2, 5, 4, 8, seed=1), normal(2, 5, 4, 8, seed=2)
    mask = np.random.default_rng(0).random(shape) < 0.5
    mask[..., 0] = True
    scores = np.where(mask[:, None] if mask.ndim == 3 else mask, np.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5, -np.inf)
    found = jax.jit(partial(attn_jax.attention, backend=backend))(q, k, v, mask)
    np.testing.assert_allclose(found, np.einsum("bhqk,bkhd->bqhd", softmax(scores, axis=-1), v), atol=1e-5)


def test_a_mask_that_does_not_fit_names_both_shapes():
    q = normal(2, 3, 4, 8)
    with pytest.raises(ValueError, match=r"\(2, 3\) does not fit .* \(2, 4, 3, 3\).*mask\[:, None\]"):
        attn_jax.attention(q, q, q, jnp.ones((2, 3), bool))


def test_the_encoder_alone_takes_a_padding_mask():
    encode, x = jax.jit(partial(attn_jax.Encoder(SIZES).apply, {"params": PARAMS["encoder"]})), normal(1, 6, 16)
    np.testing.assert_allclose(encode(x, jnp.arange(6)[None] < 4)[:, :4], encode(x[:, :4]), atol=1e-5)


def test_the_decoder_alone_is_a_causal_language_model_with_a_cache():
    decoder, x = attn_jax.Decoder(dataclasses.replace(SIZES, decoder_layers=2)), normal(2, 5, 16)
    variables = jax.jit(decoder.init)(jax.random.key(0), x)
    assert "cross" not in str(jax.tree.structure(variables))
    whole, cache = jax.jit(decoder.apply)(variables, x), decoder.apply(variables, 2, 1, 5, method="start")
    step = jax.jit(partial(decoder.apply, method="step"))
    for position in range(5):
        found, cache = step(variables, x[:, position, None], cache)
        np.testing.assert_allclose(found[:, 0], whole[:, position], atol=1e-5)


def test_a_decoder_with_cross_attention_refuses_to_run_without_its_memory():
    with pytest.raises(ValueError, match="needs `memory`"):
        jax.eval_shape(attn_jax.Decoder(SIZES).apply, {"params": PARAMS["decoder"]}, normal(1, 3, 16))


@pytest.mark.usefixtures("standard_promotion")
def test_an_encoder_learns_inside_an_nnx_model():
    nnx = nnx_or_skip()

    class Classifier(nnx.Module):
        def __init__(self, rngs):
            encoder = attn_jax.Encoder(dataclasses.replace(SIZES, dropout=0.1))
            self.encoder = nnx.bridge.ToNNX(encoder, rngs=rngs).lazy_init(jnp.ones((1, 1, 16)))

        def __call__(self, x, train):
            return self.encoder(x, train=train).mean(1)[:, 0]

    model, x = Classifier(nnx.Rngs(params=0, dropout=1)), normal(32, 4, 16)
    optimizer, labels = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param), x[:, :, 3].sum(1) > 0

    @nnx.jit
    def step(model, optimizer):
        gradient = nnx.grad(lambda model: optax.sigmoid_binary_cross_entropy(model(x, True), labels).mean())(model)
        optimizer.update(model, gradient)

    for _ in range(40):
        step(model, optimizer)
    assert ((nnx.jit(lambda model: model(x, False))(model) > 0) == labels).all()


# A recurrent network that shares no code with the package. It starts from id 3 and ends with id 2.
START, END, WORDS, LENGTH = 3, 2, 4, 4
RECURRENT = {"embedding": normal(WORDS, 6), "recurrent": normal(6, 6, seed=1), "out": normal(6, WORDS, seed=2) / 2}


def search_recurrent(search, beams, weights, hidden, **options):
    def step(state, tokens, parents):
        hidden = jnp.take_along_axis(state["hidden"], parents[:, :, None], axis=1)
        hidden = jnp.tanh(hidden @ weights["recurrent"] + weights["embedding"][tokens])
        return jax.nn.log_softmax(hidden @ weights["out"]), {"hidden": hidden, "calls": state["calls"] + 1}

    state, limits = {"hidden": hidden[:, None].repeat(beams, 1), "calls": 0}, jnp.full(len(hidden), LENGTH)
    return search(step, state, limits, max_length=LENGTH, eos_id=END, start_id=START, alpha=0.0, **options)


def next_log_probs(hidden, prefix):
    weights = jax.device_get(RECURRENT)
    for token in (START, *prefix):
        hidden = np.tanh(hidden @ weights["recurrent"] + weights["embedding"][token])
    return log_softmax(hidden @ weights["out"])


def log_probability(hidden, sentence):
    return sum(next_log_probs(hidden, sentence[:index])[token] for index, token in enumerate(sentence))


@pytest.mark.parametrize("transform", ["vmap", "pmap", "shard_map"])
def test_the_searches_work_on_a_strangers_model_under_a_transform(transform):
    def searches(weights, rows):
        hidden, seeds = rows
        return (
            search_recurrent(attn_jax.beam_search, 108, weights, hidden, beam_size=108, n_best=3),
            search_recurrent(attn_jax.greedy_search, 1, weights, hidden),
            search_recurrent(attn_jax.sample, 1, weights, hidden, keys=jax.vmap(jax.random.key)(seeds)),
        )

    states = normal(4, 6, seed=3)
    beam, greedy, drawn = jax.device_get(by_halves(transform, searches, RECURRENT, (states, jnp.arange(4))))
    all_ended = [(*words, END) for size in range(LENGTH) for words in itertools.product((0, 1, 3), repeat=size)]
    for row, hidden in enumerate(np.asarray(states)):

        def sentences(found, row=row):
            return [tuple(x[:length]) for x, length in zip(found.tokens[row], found.lengths[row], strict=True)]

        assert sentences(beam) == sorted(all_ended, key=partial(log_probability, hidden), reverse=True)[:3]
        [path], [draw] = sentences(greedy), sentences(drawn)
        assert path == tuple(next_log_probs(hidden, path[:index]).argmax() for index in range(len(path)))
        assert drawn.scores[row, 0] == pytest.approx(log_probability(hidden, draw), abs=1e-4)


def test_our_own_cache_is_searched_under_shard_map():
    def translate(params, source):
        def step(cache, tokens, parents):
            logits, cache = MODEL.apply({"params": params}, tokens, cache.reorder(parents), method="step")
            return jax.nn.log_softmax(logits), cache

        cache = MODEL.apply({"params": params}, source, jnp.ones_like(source), 2, 5, method="start")
        return attn_jax.beam_search(step, cache, jnp.full(len(source), 5), max_length=5, eos_id=1, beam_size=2)

    source = packed().source
    assert_trees_close(by_halves("shard_map", translate, PARAMS, source), jax.jit(translate)(PARAMS, source), atol=1e-5)
