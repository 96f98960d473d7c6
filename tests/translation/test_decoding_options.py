"""Ensembles, sampling, and scores of given pairs."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attn_jax
from attn_jax.core.decoding.greedy import sample
from attn_jax.core.decoding.stepping import Stragglers
from attn_jax.errors import UserError
from attn_jax.storage.saved_model import write_model
from attn_jax.storage.weights import read_any
from tests.helpers import read_lines, write_lines


@pytest.fixture(scope="module")
def sources(corpus):
    return read_lines(corpus / "test.en")


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_draws_have_the_frequencies_asked_for_and_the_models_own_scores(options, weights):
    log_probs, keys = jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3])), jax.random.split(jax.random.key(0), 3000)

    def draw(**more):
        def step(state, tokens, _):
            return jnp.broadcast_to(log_probs, (*tokens.shape, 4)), state

        return sample(step, (), jnp.full(3000, 2), keys=keys, max_length=2, eos_id=9, alpha=0.0, **options, **more)

    tokens, _, scores = jax.device_get(draw())
    expected = np.divide(weights, sum(weights))
    pairs = np.bincount(4 * tokens[:, 0, 0] + tokens[:, 0, 1], minlength=16) / 3000
    assert pairs == pytest.approx(np.outer(expected, expected).ravel(), abs=0.03)
    np.testing.assert_allclose(scores[:, 0], np.asarray(log_probs)[tokens[:, 0]].sum(-1), rtol=1e-5)
    np.testing.assert_array_equal(draw(stragglers=Stragglers(1000, 1, lambda state, _: state)).tokens, tokens)


def test_a_lines_draws_follow_from_the_seed_and_its_number(finished_run, sources):
    def draws(seed, lines, first_line=1):
        translator = attn_jax.load(finished_run, "decode.sample=true", "decode.top_k=20", f"decode.seed={seed}")
        return [[found.text for found in best] for best in translator.n_best(lines, 3, first_line=first_line)]

    first = draws(1, sources)
    assert first[5:] == draws(1, sources[5:], first_line=6)
    assert first != draws(2, sources)
    assert sum(len(set(texts)) == 3 for texts in first) > 10
    with pytest.raises(UserError, match=r"Add decode\.sample=true"):
        attn_jax.load(finished_run, "decode.top_k=20")


def test_an_ensemble_searches_and_scores_by_its_models_mean_probability(cli, finished_run, sources, tmp_path):
    write_model(tmp_path / "early", read_any(finished_run, 10))
    members = [attn_jax.load(name) for name in (finished_run, "early")]
    ensemble, tokenizer = attn_jax.load([finished_run, "early"], "decode.beam_size=1"), members[0].tokenizer
    passes = [jax.jit(lambda *rows, x=x: jax.nn.softmax(x.model.apply({"params": x.params}, *rows))) for x in members]

    def mean(source, target):
        rows = [np.pad(ids, (0, 24 - len(ids)))[None].astype(np.int32) for ids in (source, target)]
        segments = [(np.arange(24)[None] < len(ids)).astype(np.int32) for ids in (source, target)]
        return np.mean([probabilities(*rows, *segments)[0, : len(target)] for probabilities in passes], axis=0)

    found, eos = ensemble.translate(sources), tokenizer.eos_id
    for ids, text, score in zip(tokenizer.encode(sources), found, ensemble.score(sources, sources[::-1]), strict=True):
        target = []
        while eos not in target and len(target) < len(ids) + 5:
            target.append(int((mean([*ids, eos], [*target, 0])[-1] * (target != [] or np.arange(700) != eos)).argmax()))
        assert text == tokenizer.decode(target)
        given = [*tokenizer.encode(sources[::-1])[tokenizer.encode(sources).index(ids)], eos]
        total = np.log(mean([*ids, eos], given)[np.arange(len(given)), given]).sum()
        assert score == pytest.approx((total / ((5 + len(given)) / 6) ** 4, total, len(given)), rel=1e-4)
    lines = "\n".join(sources).encode()
    assert (
        cli("translate", finished_run, "--ensemble", "early", "decode.beam_size=1", stdin=lines)[1].splitlines()
        == found
    )


def test_an_ensemble_needs_one_vocabulary(finished_run, tmp_path):
    saved = read_any(finished_run)
    files = {name: content.replace(b"Lehrer", b"Lehrex") for name, content in saved.tokenizer.files.items()}
    write_model(tmp_path / "other", dataclasses.replace(saved, tokenizer=type(saved.tokenizer)(files)))
    with pytest.raises(UserError, match="other has another vocabulary"):
        attn_jax.load([finished_run, tmp_path / "other"])


def test_rescore_gives_a_line_for_each_pair_and_prefers_real_ones(cli, finished_run, corpus, sources, tmp_path):
    targets = read_lines(corpus / "test.de")
    write_lines(
        tmp_path / "a.tsv", [f"{sources[0]}\t{target}" for target in (targets[0], " ".join(targets[0].split()[::-1]))]
    )
    (_, real, _), (_, scrambled, _) = (
        map(float, x.split()) for x in cli("rescore", finished_run, "--source", "a.tsv")[1].splitlines()
    )
    assert real > scrambled
    out = cli("rescore", finished_run, "--source", corpus / "test.en", "--target", corpus / "test.de")[1]
    assert (out.count("\n"), float(out.split()[1])) == (13, pytest.approx(real, abs=1e-3))


def test_the_recipe_for_tagged_back_translation(cli, tiny_words, corpus, tmp_path):
    def both_ways(split):
        return f"{{path: {corpus / split}, tag: de}}, {{path: {corpus / split}, tag: en, reverse: true}}"

    words = *tiny_words, "train.steps=5", "data.test=null", "data.valid=null", "data.hold_out=0"
    assert cli("train", "base", *words, f"data.train=[{both_ways('train')}]", "--run", "both")[0] == 0
    shutil.copy(corpus / "valid.de", "mono.de")
    write_lines(tmp_path / "tagged.de", [f">>en<< {line}" for line in read_lines(tmp_path / "mono.de")])
    assert cli("translate", "both", "--input", "tagged.de", "--output", "mono.en", "decode.sample=true")[0] == 0
    mix = f"data.train=[{{path: {corpus / 'train'}, weight: 1}}, {{path: mono, tag: bt, weight: 1}}]"
    status, _, log = cli("train", "base", *words, mix, "--run", "mixed")
    assert (status, "mono.de, tagged bt: 13 pairs read" in log) == (0, True)
    assert [list(read_any(run).tokenizer.tags) for run in ("both", "mixed")] == [[">>de<<", ">>en<<"], [">>bt<<"]]
