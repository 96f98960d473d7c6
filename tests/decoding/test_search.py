"""The searches on a toy model: a table of next-token probabilities for every prefix."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from attn_jax.core.decoding.beam import _best_continuations, beam_search
from attn_jax.core.decoding.greedy import greedy_search, sample
from attn_jax.core.decoding.stepping import Stragglers

VOCAB, EOS, LENGTH = 4, 2, 5
LIMITS = np.array([5, 3, 5, 4, 5, 2, 5, 5], np.int32)


def code(prefix):
    return functools.reduce(lambda number, token: number * VOCAB + token + 1, prefix, 0)


def random_tables(seed):
    logits = 2 * np.random.default_rng(seed).normal(size=(len(LIMITS), code([VOCAB - 1] * LENGTH) + 1, VOCAB))
    return log_softmax(logits, axis=-1).astype(np.float32)


STATIC = "beam_size", "n_best", "alpha", "penalty", "early_stopping", "thin"


@functools.partial(jax.jit, static_argnums=0, static_argnames=STATIC)
def _run(search, tables, limits, thin=None, **options):
    def step(state, tokens, parents):
        tables, codes = state
        codes = jnp.take_along_axis(codes, parents, axis=1) * VOCAB + tokens + 1
        return jnp.take_along_axis(tables, codes[:, :, None], axis=1, mode="clip"), (tables, codes)

    codes = jnp.zeros((len(limits), options.get("beam_size", 1)), jnp.int32)
    options["stragglers"] = thin and Stragglers(*thin, lambda state, rows: jax.tree.map(lambda x: x[rows], state))
    return search(step, (tables, codes), limits, max_length=LENGTH, eos_id=EOS, start_id=-1, **options)


def run(search, tables, limits=LIMITS, **options):
    found = jax.device_get(_run(search, tables, limits, **options))
    return [
        [(tuple(tokens[:length].tolist()), score) for tokens, length, score in zip(*sentence, strict=True)]
        for sentence in zip(*found, strict=True)
    ]


def log_prob(table, tokens):
    return sum(float(table[code(tokens[:index]), token]) for index, token in enumerate(tokens))


def assert_same(found, expected):
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
    np.testing.assert_allclose([score for _, score in found], [score for _, score in expected], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "penalty"),
    [
        ({"alpha": 0.6, "n_best": 3}, lambda length: ((5 + length) / 6) ** 0.6),
        ({"alpha": 0.0, "n_best": 1}, lambda length: 1),
        ({"alpha": 2.0, "n_best": 1, "penalty": "length"}, lambda length: length**2),
    ],
)
def test_a_wide_beam_equals_exhaustive_search(options, penalty):
    for seed in range(4):
        tables = random_tables(seed)
        results = run(beam_search, tables, beam_size=VOCAB * 3 ** (LENGTH - 1), **options)
        for table, limit, found in zip(tables, LIMITS, results, strict=True):
            endings = [(*words, EOS) for n in range(limit) for words in itertools.product((0, 1, 3), repeat=n)]
            scored = [(tokens, log_prob(table, tokens) / penalty(len(tokens))) for tokens in endings]
            assert_same(found, sorted(scored, key=lambda pair: -pair[1])[: options["n_best"]])


@pytest.mark.parametrize("seed", range(5))
def test_a_narrow_beam_equals_one_written_with_lists_that_never_stops_early(seed):
    tables = random_tables(seed)
    for table, limit, found in zip(tables, LIMITS, run(beam_search, tables, beam_size=2, n_best=2), strict=True):
        alive, ended = [()], []
        for _ in range(limit):
            grown = sorted(((*beam, t) for beam in alive for t in range(VOCAB)), key=lambda x: -log_prob(table, x))
            ended += [tokens for tokens in grown[:2] if tokens[-1] == EOS]
            alive = [tokens for tokens in grown if tokens[-1] != EOS][:2]
        scores = {tokens: log_prob(table, tokens) / ((5 + len(tokens)) / 6) ** 0.6 for tokens in ended + alive}
        expected = sorted(ended, key=lambda tokens: -scores[tokens]) + alive
        assert_same(found, [(tokens, scores[tokens]) for tokens in expected[:2]])


def test_greedy_search_takes_the_likeliest_token():
    tables = random_tables(0)
    for table, limit, found in zip(tables, LIMITS, run(greedy_search, tables, alpha=0.0), strict=True):
        tokens = ()
        while len(tokens) < limit and EOS not in tokens:
            tokens += (int(table[code(tokens)].argmax()),)
        assert_same(found, [(tokens, log_prob(table, tokens))])


def test_without_any_end_the_best_unfinished_beam_is_returned_at_its_own_limit():
    tables = random_tables(0)
    tables[:, :, EOS] = -np.inf
    for table, limit, [(tokens, _)] in zip(tables, LIMITS, run(beam_search, tables, beam_size=81), strict=True):
        assert tokens == max(itertools.product((0, 1, 3), repeat=limit), key=functools.partial(log_prob, table))


def test_the_search_stops_once_no_beam_can_win():
    calls = []

    def step(state, tokens, parents):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.log(jnp.array([0.01, 0.01, 0.97, 0.01])) * jnp.ones((1, 2, 1)), state

    found = beam_search(step, (), jnp.array([50]), max_length=50, eos_id=EOS, beam_size=2)
    assert found.lengths.tolist() == [[1]]
    jax.effects_barrier()
    assert len(calls) == 1


@pytest.mark.parametrize("thin", [(2, LENGTH), (3, 1)], ids=["when-few-are-left", "early-in-several-groups"])
@pytest.mark.parametrize(("search", "options"), [(greedy_search, {}), (beam_search, {"beam_size": 2, "n_best": 2})])
def test_finished_sentences_leaving_the_batch_changes_nothing(search, options, thin):
    for seed in range(8):
        tables = random_tables(seed)
        assert run(search, tables, thin=thin, **options) == run(search, tables, **options)


@pytest.mark.parametrize("vocab", [64, 700])
def test_top_k_by_blocks_equals_sorting(vocab):
    rng = np.random.default_rng(0)
    so_far, following = (rng.normal(size=shape).astype(np.float32) for shape in ((20, 4), (20, 4, vocab)))
    following[:10, 1, -20:] += 3  # many of the best in one block, and that the last
    best, parents, tokens = jax.jit(_best_continuations, static_argnums=2)(so_far, following, 8)
    totals = (so_far[:, :, None] + following).reshape(20, -1)
    np.testing.assert_array_equal(parents * vocab + tokens, np.argsort(-totals)[:, :8])
    np.testing.assert_array_equal(best, -np.sort(-totals)[:, :8])


PREFIXES = np.array([[0, 1], [3, -1], [-1, -1], [1, 1], [3, EOS], [0, 3], [1, -1], [3, 0]], np.int32)


@pytest.mark.parametrize("thin", [None, (2, 1)])
def test_a_wide_beam_finds_the_best_that_begins_with_the_prefix(thin):
    tables = random_tables(3)
    found = run(beam_search, tables, beam_size=4**4, alpha=0.0, prefix=PREFIXES, thin=thin)
    for table, limit, prefix, [(tokens, score)] in zip(tables, LIMITS, PREFIXES, found, strict=True):
        start = tuple(prefix[prefix >= 0].tolist())
        bodies = (x for length in range(limit) for x in itertools.product((0, 1, 3), repeat=length))
        ended = [(*body, EOS) for body in bodies if (*body, EOS)[: len(start)] == start]
        assert tokens == max(ended, key=functools.partial(log_prob, table), default=start)
        assert score == pytest.approx(log_prob(table, tokens), rel=1e-5)


def test_greedy_search_and_sampling_go_on_from_the_prefix():
    tables, keys = random_tables(4), jax.random.split(jax.random.key(0), len(LIMITS))
    greedy, drawn = run(greedy_search, tables, prefix=PREFIXES), run(sample, tables, prefix=PREFIXES, keys=keys)
    for table, limit, prefix, [(tokens, _)], [(draw, _)] in zip(tables, LIMITS, PREFIXES, greedy, drawn, strict=True):
        expected = prefix[prefix >= 0].tolist()
        assert list(draw[: len(expected)]) == expected
        while len(expected) < limit and EOS not in expected:
            expected.append(table[code(expected)].argmax())
        assert list(tokens) == expected


@pytest.mark.parametrize("seed", range(3))
def test_with_early_stopping_a_search_ends_once_as_many_beams_have_ended_as_it_holds(seed):
    tables = random_tables(seed)
    results = run(beam_search, tables, beam_size=2, alpha=2.0, early_stopping=True)
    for table, limit, found in zip(tables, LIMITS, results, strict=True):
        alive, ended, leader_has_ended = [()], [], False
        while len(alive[0]) < limit and not (len(ended) >= 2 and leader_has_ended):
            grown = sorted(((*beam, t) for beam in alive for t in range(VOCAB)), key=lambda x: -log_prob(table, x))
            ended += [tokens for tokens in grown[:2] if tokens[-1] == EOS]
            leader_has_ended |= grown[0][-1] == EOS
            alive = [tokens for tokens in grown if tokens[-1] != EOS][:2]
        scores = {tokens: log_prob(table, tokens) / ((5 + len(tokens)) / 6) ** 2 for tokens in ended or alive[:1]}
        assert_same(found, [max(scores.items(), key=lambda pair: pair[1])])


def test_stopping_early_waits_for_the_likeliest_beam():
    def step(position, tokens, parents):  # sure of six tokens 2 and then EOS; any other beam ends at once
        sure = jnp.where(position < 6, jnp.array([1e-9, 1e-3, 0.999]), jnp.array([1e-9, 0.999, 1e-3]))
        return jnp.broadcast_to(jnp.log(sure), (*tokens.shape, 3)), position + 1

    found = beam_search(step, jnp.int32(0), jnp.array([10]), max_length=10, eos_id=1, beam_size=2, early_stopping=True)
    assert found.tokens[0, 0, : found.lengths[0, 0]].tolist() == [2] * 6 + [1]
