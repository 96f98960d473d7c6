"""A user's own parts, from outside the package."""

import dataclasses
import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import attn_jax
from attn_jax.devices.choice import choose_runtime
from attn_jax.storage.migrations import model_settings
from attn_jax.storage.own_classes import custom_parts
from attn_jax.storage.run_folder import RunFolder
from attn_jax.training.compiled import for_training
from attn_jax.training.plan.settings import settle
from tests.helpers import ROOT, VOCAB, assert_trees_close, small_model
from tests.project.test_docs import examples, run_examples

SIZES = small_model(encoder_layers=1, decoder_layers=1)[0].config


@pytest.fixture(scope="module")
def example(tiny_words, tmp_path_factory):
    """The names that docs/extending.md defines, and the run that it trains."""
    folder = tmp_path_factory.mktemp("extending")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return run_examples(ROOT / "docs/extending.md", tiny_words, patch), folder / "runs/alibi"


def test_the_manuals_model_learns_and_its_search_agrees_with_its_whole_pass(example):
    names, _ = example
    translator, (_, losses) = names["translator"], names["history"].curve("loss")
    assert losses[-1] < 0.7 * losses[0]
    assert set(translator.params["encoder"]["layers_0"]["feed_forward"]) == {"Dense_0", "Dense_1"}
    [best], tokenizer = translator.n_best("The child sees a dog.", 1)[0], translator.tokenizer
    source, target = ([*ids, tokenizer.eos_id] for ids in tokenizer.encode(["The child sees a dog.", best.text]))
    target = target[: len(source) + 4]  # a translation that meets its limit has no EOS
    logits = jax.jit(translator.model.apply)({"params": translator.params}, np.array([source]), np.array([target]))
    total = jax.nn.log_softmax(logits)[0, np.arange(len(target)), np.array(target)].sum()
    assert best.score == pytest.approx(float(total) / ((5 + len(target)) / 6) ** 4, rel=1e-4)


def test_weights_load_only_into_the_code_that_they_were_trained_with_unless_the_user_vouches(example, tiny_words):
    names, run = example
    cubed = partial(names["mine"], feed_forward_cls=partial(names["PoweredReLU"], power=3))
    renamed = partial(names["mine"], feed_forward_cls=type("Renamed", (names["PoweredReLU"],), {}))
    pair, vouching = (
        (["The child sees a dog."], ["Das Kind sieht einen Hund."]),
        "model.custom=Alibi+PoweredReLU",
    )
    expected = names["translator"].score(*pair)[0].log_probability
    assert attn_jax.load(run, checkpoint="last", model=names["mine"]).score(*pair)[0].log_probability == expected
    for model, message in (
        (cubed, "PoweredReLU.power=2, not PoweredReLU.power=3"),
        (renamed, "not Alibi.Renamed"),
    ):
        for call in (
            partial(attn_jax.load, run),
            partial(attn_jax.load, run, checkpoint="last"),
            partial(attn_jax.train, "demo", *tiny_words, run=run),
            partial(attn_jax.train, "demo", *tiny_words, f"train.init_from={run}", run=run.parent / "tuned"),
        ):
            with pytest.raises(attn_jax.UserError, match=message):
                call(model=model)
    assert attn_jax.load(run, vouching, model=renamed).score(*pair)[0].log_probability == expected
    assert attn_jax.load(run, vouching, model=cubed).score(*pair)[0].log_probability != pytest.approx(
        expected, abs=1e-3
    )
    with pytest.raises(attn_jax.UserError, match="does not fit Alibi, at"):
        attn_jax.load(run, vouching, model=partial(attn_jax.Transformer, self_attention_cls=names["Alibi"]))


def test_a_resume_takes_the_same_classes_from_a_file_but_not_other_values(example, tiny_words):
    code, run = "".join(examples(ROOT / "docs/extending.md")[:2]), RunFolder(example[1])

    def resume(code, *words):
        exec(code, names := {"__name__": "example"})
        return settle(attn_jax.load_config("demo", *tiny_words, *words), run, names["mine"]).earlier

    assert resume(code)
    cubed = code.replace("power: int = 2", "power: int = 3")
    with pytest.raises(attn_jax.UserError, match=r"was trained with PoweredReLU\.power=2"):
        resume(cubed)
    assert resume(cubed, "model.custom=Alibi+PoweredReLU")


def test_without_the_users_code_the_run_is_refused(example, tiny_words, cli):
    _, run = example
    for words in (
        ["translate", run],
        ["translate", run, "--checkpoint", "last"],
        ["export", run, "--format", "ctranslate2", "--output", "out"],
        ["train", "demo", *tiny_words, "--run", run],
        ["train", "demo", *tiny_words, "model.custom=Alibi+PoweredReLU", "--run", run],
        ["train", "finetune", f"train.init_from={run}", *tiny_words],
    ):
        status, _, log = cli(*words)
        assert status == 2
        assert "model.custom=Alibi+PoweredReLU" in log


@pytest.fixture
def my_models(tmp_path, monkeypatch):
    """The manual's classes, as a module in the working directory."""
    (tmp_path / "my_models.py").write_text("".join(examples(ROOT / "docs/extending.md")[:2]))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "--model", "my_models:mine"
    sys.modules.pop("my_models", None)


@pytest.mark.slow
def test_every_command_takes_the_users_model(example, my_models, finished_run, corpus, tiny_words, cli):
    (names, run), line = example, "The child sees a dog."
    for words in (
        ["train", "demo", *tiny_words, "--run", "again"],
        ["eval", "again"],
        ["rescore", run, "--source", corpus / "test.en", "--target", corpus / "test.de"],
        ["attention", run, "--source", line],
        ["compare", finished_run, run],
        ["info", "demo", *tiny_words],
    ):
        status, _, log = cli(*words, *my_models)
        warnings = [x for x in log.splitlines() if "warning" in x and "repeats itself" not in x]  # it is barely trained
        assert (status, warnings) == (0, []), log
    assert_trees_close(attn_jax.load("again", model=names["mine"]).params, names["translator"].params, atol=0)


def test_the_command_line_runs_the_code_that_it_is_named(example, my_models, cli):
    (names, run), line = example, "The child sees a dog."
    assert cli("save", run, "--output", "kept", *my_models)[0] == 0
    assert cli("translate", "kept", *my_models, stdin=line.encode())[1] == names["translator"].translate(line) + "\n"
    status, _, log = cli("export", run, "--format", "ctranslate2", "--output", "out", *my_models)
    assert (status, "cannot express model.custom=Alibi+PoweredReLU" in log) == (2, True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_models", "takes MODULE:FACTORY"),
        ("absent.models:mine", "absent.models is neither in"),
        ("my_models.py:theirs", "my_models.py has no theirs"),
        ("os:getcwd", "It is called with the model's settings"),
        ("my_models:PoweredReLU", "should make a Transformer"),
        ("broken:mine", "broken.py, line 2: ModuleNotFoundError: No module named 'absent'"),
    ],
)
def test_a_model_that_cannot_be_made_is_explained(name, message, my_models, finished_run, cli, tmp_path):
    (tmp_path / "broken.py").write_text("import os\nimport absent\n")
    status, _, log = cli("translate", finished_run, "--model", name)
    assert (status, message in log) == (2, True), log


class SaysOneToken(attn_jax.Transformer):
    def step(self, previous, cache):
        logits, cache = super().step(previous, cache)
        return logits.at[..., 300].set(1e4), cache


def test_translation_uses_a_subclasss_step(finished_run):
    translator = attn_jax.load(finished_run, "decode.beam_size=1", model=SaysOneToken)
    found = translator.translate("The child sees a dog.")
    assert set(found.replace(" ", "")) == set(translator.tokenizer.decode([300]))


class NeedsItsBackend(nn.Module):
    config: attn_jax.ModelConfig
    backend: str

    def __call__(self, x, mask, positions, *, train):
        return x


def test_a_part_may_require_its_backend():
    assert custom_parts(attn_jax.Transformer(SIZES, VOCAB, self_attention_cls=NeedsItsBackend)) == "NeedsItsBackend"


def test_what_a_factory_chooses_holds_unless_the_settings_say_otherwise(finished_run):
    factory = partial(attn_jax.Transformer, remat=True, backend="plain", dtype=jnp.bfloat16)
    for words, expected in (((), "bfloat16"), (("runtime.precision=float32",), "float32")):
        settled = settle(attn_jax.load_config("demo", *words), factory=factory)
        runtime = choose_runtime(settled.config.runtime, settled.config.model, train=True)
        trained = for_training(settled.factory(settled.config.model, VOCAB), settled.config, runtime)
        for model in (trained, attn_jax.load(finished_run, *words, model=factory).model):
            assert (model.remat, model.backend, model.dtype.name) == (True, "plain", expected)


class Sharper(attn_jax.Transformer):
    def __call__(self, *batch, train=False):
        return 2 * super().__call__(*batch, train=train)

    def step(self, previous, cache):
        logits, cache = super().step(previous, cache)
        return 2 * logits, cache


def test_the_check_finds_a_loss_that_ignores_a_change_to_the_logits():
    with pytest.raises(AssertionError, match=r"The model fails loss = logits \(off by [^,]*$"):
        attn_jax.check_model(Sharper(SIZES, VOCAB))


def test_a_made_model_is_refused_in_place_of_its_maker(finished_run):
    with pytest.raises(attn_jax.UserError, match="should make a Transformer"):
        attn_jax.load(finished_run, model=attn_jax.Transformer(SIZES, VOCAB))


class Unmasked(attn_jax.SelfAttention):
    def __call__(self, x, mask, positions, *, train):
        return super().__call__(x, mask | (mask.mT & (positions[:, None] > 0)), positions, train=train)


class CountsFromTheRowsStart(nn.Module):
    config: attn_jax.ModelConfig

    def __call__(self, x, *, train):
        return x + attn_jax.sinusoids(*x.shape[1:])


class ForgetsItsStep(attn_jax.CrossAttention):
    def __call__(self, x, memory, mask, *, train):
        gate = self.variables["params"]["out"]["bias"] if self.has_variable("params", "out") else 0  # starts at 0
        return super().__call__(x, memory, mask, train=train) * (1 + 5 * gate)


@pytest.mark.parametrize(
    ("part", "failures"),
    [
        ({"self_attention_cls": Unmasked}, {"causal", "cached = full"}),
        ({"feed_forward_cls": CountsFromTheRowsStart}, {"packed = unpacked", "cached = full"}),
        ({"cross_attention_cls": ForgetsItsStep}, {"cached = full"}),
    ],
)
def test_the_check_names_just_what_is_broken(part, failures):
    with pytest.raises(AssertionError) as error:
        attn_jax.check_model(attn_jax.Transformer(SIZES, VOCAB, **part))
    assert {name for name in ("causal", "packed = unpacked", "cached = full") if name in str(error.value)} == failures


class Narrow(nn.Module):
    config: attn_jax.ModelConfig

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(1)(x)


def test_a_part_of_the_wrong_width_is_not_broadcast():
    layer = attn_jax.EncoderLayer(SIZES, feed_forward_cls=Narrow)
    with pytest.raises(ValueError, match=r"\(2, 3, 16\) and \(2, 3, 1\)"):
        jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((2, 3, 16)))


class OtherKernels(nn.Module):
    config: attn_jax.ModelConfig

    @nn.compact
    def __call__(self, x, *, train):
        return nn.DenseGeneral(16, axis=(-2, -1))(nn.Dense(6, name="qkv")(x).reshape(*x.shape[:2], 2, 3))


@pytest.mark.usefixtures("standard_promotion")
def test_muon_and_bfloat16_take_a_users_kernels_of_any_shape():
    config = attn_jax.load_config("multi30k", "train.warmup_steps=1")
    config = dataclasses.replace(config, model=SIZES)
    model = attn_jax.Transformer(SIZES, VOCAB, dtype=jnp.bfloat16, feed_forward_cls=OtherKernels)
    state, tokens = attn_jax.initial_state(model, config), jnp.arange(8).reshape(2, 4)
    batch = attn_jax.Batch(tokens, tokens, tokens >= 0, tokens >= 0)
    after, _ = jax.jit(partial(attn_jax.update, model=model, config=config))(state, batch)
    for old, new in zip(
        *(jax.tree.leaves(x.params["decoder"]["layers_0"]["feed_forward"]) for x in (state, after)), strict=True
    ):
        assert np.isfinite(new).all()
        assert (old != new).mean() > 0.9


def test_the_manuals_experts_pass_the_check_and_their_balance_is_logged(example):
    names, run = example
    attn_jax.check_model(names["with_experts"](SIZES, VOCAB))
    _, balance = attn_jax.History.read(run.parent / "experts").curve("extra/balance")
    assert all(0.015 < value <= 0.08 for value in balance)  # two layers, each from 0.01 if even to 0.04


def test_alibi_is_its_formula(example):
    config, rng = dataclasses.replace(SIZES, num_heads=4), np.random.default_rng(0)
    module, x = example[0]["Alibi"](config), jnp.float32(rng.normal(size=(1, 6, 16)))
    variables = module.init(jax.random.key(0), x)
    qkv, out = (jax.device_get(variables["params"][name]["kernel"]) for name in ("qkv", "out"))
    q, k, v = (np.asarray(x[0]) @ qkv).reshape(6, 3, 4, 4).transpose(1, 2, 0, 3)
    distance = np.abs(np.arange(6) - np.arange(6)[:, None])
    scores = q @ k.mT / 2 - np.array([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None, None] * distance
    expected = (scipy.special.softmax(scores, -1) @ v).transpose(1, 0, 2).reshape(6, 16) @ out
    np.testing.assert_allclose(module.apply(variables, x)[0], expected, atol=1e-5)


class OwnProjections(attn_jax.SelfAttention):
    @nn.compact
    def project(self, x, positions):
        return tuple(nn.DenseGeneral((2, 8))(x) for _ in range(3))


class LooksBack(attn_jax.SelfAttention):
    def score_bias(self, offsets):
        return 2.0 * (offsets == -1).astype(jnp.float32)


def test_rotation_survives_a_users_projections_and_the_check_notices_where_it_does_not():
    rotary = dataclasses.replace(SIZES, positions="rotary")
    attn_jax.check_model(attn_jax.Transformer(rotary, VOCAB, self_attention_cls=OwnProjections))
    blind = attn_jax.Transformer(
        dataclasses.replace(rotary, rotate_in_project=True), VOCAB, self_attention_cls=OwnProjections
    )
    with pytest.raises(AssertionError, match=r"fails order matters \(it ignores model.positions=rotary\)\."):
        attn_jax.check_model(blind)


def test_a_users_class_that_was_stored_before_rotation_moved_keeps_its_meaning():
    stored = {"model": {"positions": "rotary", "custom": "OwnProjections"}}
    assert model_settings(stored, "").model.rotate_in_project
    assert not model_settings({"model": stored["model"] | {"rotate_in_project": False}}, "").model.rotate_in_project
    assert not model_settings({"model": {"positions": "rotary"}}, "").model.rotate_in_project


def test_a_users_bias_joins_the_models_own_in_the_cache_too():
    config = dataclasses.replace(SIZES, positions="relative", num_heads=4, kv_heads=2)
    attn_jax.check_model(attn_jax.Transformer(config, VOCAB, self_attention_cls=LooksBack))


def test_grouped_queries_are_full_attention_with_copies_of_the_keys_and_values():
    grouped, params = small_model(num_heads=4, kv_heads=2, encoder_layers=1, decoder_layers=1)

    def widened(path, x):
        if path[0].key == "embedding" or path[-2].key not in ("qkv", "kv"):
            return x
        queries, shared = np.split(np.asarray(x), [x.shape[-1] - 16], axis=-1)
        copies = shared.reshape(*x.shape[:-1], 4, 4).repeat(2, axis=-2)
        return np.concatenate([queries, copies.reshape(*x.shape[:-1], 32)], axis=-1)

    full, tokens = attn_jax.Transformer(dataclasses.replace(grouped.config, kv_heads=None), VOCAB), np.arange(6)[None]
    expected = jax.jit(full.apply)({"params": jax.tree.map_with_path(widened, params)}, tokens, tokens)
    np.testing.assert_allclose(jax.jit(grouped.apply)({"params": params}, tokens, tokens), expected, atol=1e-5)
