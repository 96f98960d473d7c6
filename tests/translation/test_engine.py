"""`runtime.engine=ctranslate2`, judged by JAX."""

import dataclasses
import errno
import fcntl
import os
import shutil
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

import attn_jax
from attn_jax.errors import UserError
from attn_jax.files import cache
from attn_jax.files.manifests import read_manifest, write_manifest
from attn_jax.storage.saved_model import write_model
from attn_jax.storage.weights import read_any
from attn_jax.translation.engines import ctranslate2_models
from attn_jax.translation.loading import engine_for
from tests.helpers import ROOT, process, read_lines, stop_after

ENGINE, EXACT = "runtime.engine=ctranslate2", "runtime.precision=float32"


@pytest.fixture(scope="module")
def reference(finished_run):
    return attn_jax.load(finished_run)


@pytest.fixture(scope="module")
def exact(finished_run):
    return attn_jax.load(finished_run, ENGINE, EXACT)


@pytest.fixture(scope="module")
def pairs(corpus):
    return read_lines(corpus / "test.en"), read_lines(corpus / "test.de")


@partial(jax.jit, static_argnums=0)
def all_log_probs(model, params, source, target, source_segments):
    return jax.nn.log_softmax(model.apply({"params": params}, source, target, source_segments))


@pytest.mark.parametrize("limit", [{}, {"extra_length": 0}, {"max_length": 3}])
def test_greedy_search_gives_jaxs_texts_and_scores_within_each_sentences_own_limit(reference, exact, pairs, limit):
    sources = [*pairs[0], "", "sees", "sees sees"]
    ours, theirs = (x.n_best(sources, 1, beam_size=1, **limit) for x in (exact, reference))
    assert [best.text for [best] in ours] == [best.text for [best] in theirs]
    assert [best.score for [best] in ours] == pytest.approx([best.score for [best] in theirs], rel=1e-3)


@pytest.mark.parametrize("penalty", ["wu", "length"])
def test_the_n_best_are_ranked_by_our_penalty(reference, exact, pairs, penalty):
    decode = dataclasses.replace(exact.config.decode, length_penalty=penalty, alpha=2.0)
    sources, eos_id = exact.tokenizer.encode(pairs[0]), exact.tokenizer.eos_id
    for source, found in zip(sources, exact.engine.search(decode, 4, sources, []), strict=True):
        ranks = []
        for ids, score, _ in found:
            target = [*ids, eos_id][: len(source) + 1 + decode.extra_length]
            rows = (np.pad(x, (0, 32 - len(x)))[None] for x in ([*source, eos_id], target, [1] * (len(source) + 1)))
            log_probs = all_log_probs(reference.model, reference.params, *rows)[0, np.arange(len(target)), target]
            length = (5 + len(target)) / 6 if penalty == "wu" else len(target)
            assert score == pytest.approx(float(log_probs.sum()) / length**2, rel=1e-3)
            ranks.append((target[-1] != eos_id, -score))
        assert ranks == sorted(set(ranks))


def test_pairs_score_as_in_jax_and_nearly_so_in_int8(finished_run, reference, exact, pairs):
    sources, targets = [*pairs[0], "", "sees"], [*pairs[1], "sieht", ""]
    expected = np.array(reference.score(sources, targets))
    np.testing.assert_allclose(exact.score(sources, targets), expected, rtol=1e-4)
    rounded = np.array(attn_jax.load(finished_run, ENGINE, "runtime.precision=int8").score(sources, targets))
    np.testing.assert_allclose(rounded, expected, rtol=0.03)
    assert not np.allclose(rounded, expected, rtol=1e-5)


def test_markup_terms_and_sentences_are_handled_as_in_jax(reference, exact):
    texts = ["The <b>child</b> sees {name}. The dog reads https://example.org/a.", "THE DOG SEES\nthe queen", "42"]
    ours, theirs = (x.translate(texts, glossary={"queen": "Majestät"}, beam_size=1) for x in (exact, reference))
    assert ours == theirs
    assert all(kept in " ".join(ours) for kept in ("<b>", "</b>", "{name}", "https://example.org/a", "Majestät"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model", "imported"])
def test_models_of_the_first_release_run(name):
    ours, theirs = (attn_jax.load(ROOT / "tests/released" / name, *words) for words in ([ENGINE, EXACT], []))
    assert ours.translate("The child sees a dog.", beam_size=1) == theirs.translate(
        "The child sees a dog.", beam_size=1
    )


@pytest.mark.parametrize("beam", [1, 4])
def test_a_model_that_only_wants_to_say_nothing_still_says_something(finished_run, pairs, tmp_path, beam):
    saved = read_any(finished_run)
    params = jax.tree.map(np.array, saved.params)
    last_norm = params["decoder"]["layers_0"]["feed_forward_norm"]["norm"]
    last_norm["scale"][:], last_norm["bias"][:] = 0, 1
    params["embedding"][saved.tokenizer.blank_ids], params["embedding"][saved.tokenizer.eos_id] = 1, 2
    write_model(tmp_path / "mute", dataclasses.replace(saved, params=params))
    assert all(attn_jax.load(tmp_path / "mute", ENGINE).translate(pairs[0], beam_size=beam))


def test_it_converts_once_and_again_when_the_weights_are_others(copied_run, pairs, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / "cache"))

    def scores(**options):
        with caplog.at_level("INFO", "attn_jax"):
            found = attn_jax.load(copied_run, ENGINE, EXACT, **options).score(*pairs)
        np.testing.assert_allclose(found, attn_jax.load(copied_run, **options).score(*pairs), rtol=1e-4)
        return found

    assert scores() == scores() != scores(checkpoint=10)
    assert caplog.text.count("converting") == 2
    before = scores()
    shutil.rmtree(copied_run / "model")
    assert scores() != before


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Lists the converted models in a cache of this test's own."""
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / "cache"))
    return lambda: {path for path in (tmp_path / "cache/ctranslate2").iterdir() if path.is_dir()}


@pytest.fixture
def save_model(finished_run, tmp_path):
    """Saves a model with other weights each time."""
    saved, rng = read_any(finished_run), np.random.default_rng(0)

    def save(name):
        params = jax.tree.map(lambda x: x * np.float32(rng.uniform(0.9, 1)), saved.params)
        write_model(tmp_path / name, dataclasses.replace(saved, params=params))
        return tmp_path / name

    return save


def test_a_live_run_keeps_one_copy_and_another_model_keeps_its_own(run_with, save_model, copies, tmp_path):
    attn_jax.load(save_model("other"), ENGINE)
    others, seen = copies(), set()
    for _ in range(3):
        run_with(should_stop=stop_after(5))
        attn_jax.load(tmp_path / "run", ENGINE)
        assert len(copies()) == 2 and others < copies()
        seen |= copies()
    assert len(seen) == 4
    assert len(list(tmp_path.glob("cache/ctranslate2/*.lock"))) == 2


def test_the_copy_of_a_deleted_model_goes(save_model, copies):
    attn_jax.load(gone := save_model("first"), ENGINE)
    before = copies()
    shutil.rmtree(gone)
    attn_jax.load(save_model("second"), ENGINE)
    assert len(copies()) == 1 and copies() != before


def test_only_the_last_used_checkpoints_of_a_run_keep_their_copies(finished_run, copies):
    for checkpoint in ("10", "15", "20", "10,15", "10"):
        attn_jax.load(finished_run, ENGINE, checkpoint=checkpoint)
    attn_jax.load(finished_run, ENGINE, checkpoint="15,20")
    origins = " ".join((copy / "converted.json").read_text() for copy in copies())
    assert (len(copies()), "(step 10," in origins, "(step 15," in origins) == (4, True, False)


def test_the_copies_keep_within_a_size_but_for_the_one_in_use(save_model, copies, monkeypatch):
    monkeypatch.setattr(ctranslate2_models, "_MOST_BYTES", 1)
    for name in ("first", "second"):
        attn_jax.load(save_model(name), ENGINE)
        assert [name in (copy / "converted.json").read_text() for copy in copies()] == [True]


def test_a_copy_stays_while_another_is_opening_it(save_model, copies):
    with ctranslate2_models.converted(save_model("model"), None, None, "int8") as opening:
        attn_jax.load(path := save_model("model"), ENGINE)
        assert len(copies()) == 2 and (opening.folder / "model.bin").exists()
    attn_jax.load(path, ENGINE)
    assert len(copies()) == 1 and not opening.folder.exists()


def test_without_locks_a_copy_stays_for_a_while_after_it_was_opened(save_model, copies, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    attn_jax.load(save_model("model"), ENGINE)
    [first] = copies()
    attn_jax.load(path := save_model("model"), ENGINE)
    assert first.exists()
    os.utime(first, (0, 0))
    attn_jax.load(path, ENGINE)
    assert not first.exists()


def test_copies_that_name_no_source_still_open_and_are_thinned_out(save_model, copies, caplog):
    attn_jax.load(path := save_model("model"), ENGINE)
    [copy] = copies()
    facts = read_manifest(copy / "converted.json", 1, ())
    write_manifest(copy / "converted.json", 1, {key: facts[key] for key in ("settings", "origin", "tokenizer")})
    (copy / "checksums.json").unlink()
    cache._seal(copy)
    for number in range(6):
        shutil.copytree(copy, copy.with_name(f"{number:032}"))
    with caplog.at_level("INFO", "attn_jax"):
        assert attn_jax.load(path, ENGINE).translate("The child sees a dog.")
    assert ("converting" in caplog.text, "damaged" in caplog.text) == (False, False)
    assert len(copies()) == 4 and copy in copies()


@pytest.mark.parametrize("command", ["translate", "eval"])
def test_a_later_start_does_not_import_jax(finished_run, command):
    attn_jax.load(finished_run, ENGINE)
    before = "import sys; sys.modules['jax'] = sys.modules['torch'] = None"
    with process(command, finished_run, ENGINE, before=before, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        output, log = child.communicate("The child sees a dog.\n")
    assert (child.returncode, bool(output.strip()), "precision: float32" in log) == (0, True, True), log


def test_what_it_cannot_do_is_refused_by_name(finished_run, exact, tiny_words, tmp_path):
    refused = {
        "an ensemble": lambda: attn_jax.load([finished_run] * 2, ENGINE),
        "decode.sample": lambda: attn_jax.load(finished_run, ENGINE, "decode.sample=true"),
        "offer decode.sample": lambda: exact.translate("A dog.", sample=True),
        "runtime.precision=bfloat16": lambda: attn_jax.load(finished_run, ENGINE, "runtime.precision=bfloat16"),
        "runtime.attention=plain": lambda: attn_jax.load(finished_run, ENGINE, "runtime.attention=plain"),
        "the weights": lambda: exact.params,
        "attention weights": lambda: attn_jax.attention_maps(exact, "A dog."),
        "cannot train": lambda: attn_jax.train("base", *tiny_words, ENGINE, run=tmp_path / "run"),
        "int8 needs runtime.engine": lambda: attn_jax.load(finished_run, "runtime.precision=int8"),
        "does not exist": lambda: attn_jax.load(tmp_path / "nothing", ENGINE),
    }
    for words, attempt in refused.items():
        with pytest.raises(UserError, match=words):
            attempt()


def test_translate_takes_ctranslate2_wherever_that_can_do_what_is_asked(cli, finished_run, tmp_path, monkeypatch):
    def engine(model, *words):
        status, output, log = cli(
            "translate", model, "decode.beam_size=1", "decode.alpha=1", *words, stdin=b"The child sees a dog.\n"
        )
        assert (status, bool(output.strip())) == (0, True), log
        return "ctranslate2" if "engine: CTranslate2" in log else "jax"

    saved = read_any(finished_run)
    config = dataclasses.replace(saved.config, model=dataclasses.replace(saved.config.model, positions="none"))
    write_model(tmp_path / "ablated", dataclasses.replace(saved, config=config))
    assert engine(finished_run) == engine(finished_run, "runtime.precision=int8") == "ctranslate2"
    assert engine("ablated") == engine(finished_run, "decode.sample=true") == "jax"
    one, auto = [finished_run], ["runtime.engine=auto", "decode.alpha=1"]
    for names, word in ((one * 2, "decode.seed=1"), (one, "runtime.precision=bfloat16"), (one, "decode.alpha=2")):
        assert engine_for(names, [*auto, word]) == "jax"
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    assert engine_for(one, auto) == "jax"


def test_under_auto_jax_steps_in_for_what_only_it_can_do(finished_run, reference):
    ours = attn_jax.load(finished_run, "runtime.engine=auto", "decode.alpha=1")
    assert "CTranslate2" in str(ours.runtime)
    assert ours.translate("A dog.", sample=True) == reference.translate("A dog.", sample=True)


def test_stopping_early_is_the_same_in_both_engines_and_auto_heeds_a_wish_not_to(reference, exact, pairs, finished_run):
    settings = {"early_stopping": True, "alpha": 0.6, "plain": True, "extra_length": 20}
    assert exact.translate(pairs[0], **settings) == reference.translate(pairs[0], **settings)
    assert engine_for([finished_run], ["runtime.engine=auto", "decode.early_stopping=false"]) == "jax"


def test_where_ctranslate2_cannot_be_loaded_jax_translates_and_says_why(cli, finished_run, reference, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    status, out, log = cli("translate", finished_run, "decode.alpha=1", stdin=b"A dog.\n")
    assert (status, out) == (0, reference.translate("A dog.", alpha=1) + "\n")
    assert log.count("CTranslate2 cannot be loaded here") == 1
    for words in (["translate", finished_run, ENGINE], ["export", finished_run, "--format=ctranslate2", "--output=x"]):
        status, _, log = cli(*words)
        assert (status, "CTranslate2 cannot be loaded here" in log) == (2, True)
