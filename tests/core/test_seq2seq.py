"""A model as one value, judged by transformers, and under each of JAX's transformations."""

import dataclasses
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import attn_jax
from attn_jax import Seq2Seq, UserError, generate
from tests.helpers import assert_trees_close, read_lines
from tests.interop.test_families import ALL, Theirs
from tests.published import KINDS

GREEDY = partial(generate, max_length=12, beam_size=1)


@pytest.fixture(scope="module")
def pairs(corpus):
    return read_lines(corpus / "test.en")[:8], read_lines(corpus / "test.de")[:8]


@pytest.fixture(scope="module")
def t5(published):
    return attn_jax.pretrained(published("t5"), target_lang="de")


def their_batch(theirs, sources, targets):
    batch = theirs.batch(sources, targets)
    batch["labels"][batch["labels"] == theirs.tokenizer.pad_token_id] = -100
    return batch


def assert_equals_transformers(ours, theirs, sources, targets):
    batch, expected = ours.batch(sources, targets), theirs.model(**(labelled := their_batch(theirs, sources, targets)))
    loss, gradient = jax.jit(jax.value_and_grad(Seq2Seq.loss))(ours, batch)
    assert float(loss) == pytest.approx(expected.loss.item(), rel=1e-4)
    real, logits = batch.target_segments != 0, expected.logits.detach()
    np.testing.assert_allclose(np.asarray(jax.jit(Seq2Seq.logits)(ours, batch))[real], logits.numpy()[real], atol=2e-3)
    by_token = -torch.nn.functional.cross_entropy(logits.mT, labelled["labels"], reduction="none")
    np.testing.assert_allclose(jax.jit(Seq2Seq.log_probs)(ours, batch), by_token, atol=2e-3)
    expected.loss.backward()  # which leaves out the bias of the logits
    assert norm_of(gradient.params | {"bias": 0}) == pytest.approx(their_norm(theirs), rel=1e-3)

    for beam_size in (1, 4):
        search = {"num_beams": beam_size, "max_new_tokens": 14, "max_length": None}
        search |= {"early_stopping": True} if theirs.kind.prefix.startswith("translate") else {}  # as its task says
        if theirs.kind.forced:
            search["forced_bos_token_id"] = theirs.tokenizer.convert_tokens_to_ids(theirs.kind.forced)
        found = jax.jit(partial(generate, max_length=14, beam_size=beam_size))(ours, ours.batch(sources))
        assert ours.decode(found) == theirs.texts(theirs.model.generate(**theirs.batch(sources), **search))


def norm_of(tree):
    return np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in jax.tree.leaves(tree)))


def their_norm(theirs):
    """Returns the norm of their gradient, and clears it."""
    norm = norm_of([weight.grad.numpy() for weight in theirs.model.parameters() if weight.grad is not None])
    theirs.model.zero_grad()
    return norm


@pytest.mark.parametrize("name", ALL)
def test_loss_logits_gradient_and_outputs_are_those_of_transformers(published, pairs, name):
    ours = attn_jax.pretrained(published(name), **KINDS[name].languages)
    assert_equals_transformers(ours, Theirs(published(name), name), *pairs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "loss"),
    [("google-t5/t5-small", "t5", 0.155), ("google/flan-t5-small", "t5_1_1", 0.879), ("facebook/bart-base", "bart", 0)],
)
def test_so_they_are_on_real_weights(on_the_hub, name, kind, loss):
    folder, prefix = on_the_hub(name), "" if kind == "t5" else "translate English to German: "
    ours, theirs = attn_jax.pretrained(folder, **KINDS[kind].languages), Theirs(folder, kind)
    sources = [prefix + text for text in ("The house is small.", "The committee postponed its decision.", "Hello!")]
    targets = ["Das Haus ist klein.", "Der Ausschuss hat seine Entscheidung verschoben.", "Hallo!"]
    assert_equals_transformers(ours, theirs, sources, targets)
    assert not loss or float(ours.loss(ours.batch(sources[0], targets[0]))) == pytest.approx(loss, abs=1e-3)
    assert_each_gradient_is_that_of_transformers(ours, theirs, sources, targets)


def assert_each_gradient_is_that_of_transformers(ours, theirs, sources, targets):
    each = jax.jit(jax.vmap(jax.grad(Seq2Seq.loss), in_axes=(None, 0)))(ours, ours.batch(sources, targets))
    for row, pair in enumerate(zip(sources, targets, strict=True)):
        theirs.model(**their_batch(theirs, *zip(pair))).loss.backward()
        assert norm_of(jax.tree.map(itemgetter(row), each.params) | {"bias": 0}) == pytest.approx(
            their_norm(theirs), rel=1e-3
        )


def test_vmap_gives_each_examples_gradient(published, pairs):
    ours, theirs = attn_jax.pretrained(published("t5_1_1")), Theirs(published("t5_1_1"), "t5_1_1")
    assert_each_gradient_is_that_of_transformers(ours, theirs, pairs[0][:3], pairs[1][:3])


def summed_loss(model, batch):
    return model.loss(batch) * batch.target_segments.sum(dtype=jnp.float32)


def over_parts(how, function, model, batch):
    """Applies `function` to each quarter of the rows, and stacks the results."""
    parts = jax.tree.map(lambda x: x.reshape(4, -1, x.shape[-1]), batch)
    if how == "shard_map":
        mesh = jax.make_mesh((4,), ("rows",))

        def on_device(model, part):
            model = jax.lax.pcast(model, "rows", to="varying")  # or the gradient would be summed over the devices
            return jax.tree.map(lambda x: x[None], function(model, jax.tree.map(lambda x: x[0], part)))

        mapped = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows")))
        return jax.device_get(mapped(model, jax.device_put(parts, NamedSharding(mesh, P("rows")))))
    mapped = jax.pmap(function, in_axes=(None, 0)) if how == "pmap" else jax.jit(jax.vmap(function, (None, 0)))
    return jax.device_get(mapped(model, parts))


def everything(model, batch):
    return jax.value_and_grad(summed_loss)(model, batch), model.logits(batch), generate(model, batch, 12).tokens


@pytest.fixture(scope="module")
def whole(t5, pairs):
    return jax.device_get(jax.jit(everything)(t5, t5.batch(*pairs)))


@pytest.mark.parametrize("how", ["vmap", "pmap", "shard_map"])
def test_parts_of_a_batch_add_up_to_the_whole(t5, pairs, whole, how):
    sums, logits, tokens = over_parts(how, everything, t5, t5.batch(*pairs))
    assert_trees_close(jax.tree.map(lambda x: x.sum(0), sums), whole[0], atol=2e-3, rtol=1e-4)
    np.testing.assert_allclose(logits.reshape(whole[1].shape), whole[1], atol=1e-4)
    np.testing.assert_array_equal(tokens.reshape(8, -1), whole[2])


@pytest.mark.parametrize("axis", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_rows_may_be_sharded_over_a_mesh(t5, pairs, whole, axis):
    mesh = jax.make_mesh((4,), ("rows",), (axis,))
    batch = jax.device_put(t5.batch(*pairs), NamedSharding(mesh, P("rows")))
    found = jax.jit(everything)(jax.device_put(t5, NamedSharding(mesh, P())), batch)
    assert_trees_close(jax.device_get(found), whole, atol=2e-3, rtol=1e-4)


def test_a_single_example_needs_no_axis_of_rows(t5, pairs, whole):
    found = jax.jit(jax.vmap(partial(generate, max_length=12), (None, 0)))(t5, t5.batch(pairs[0]))
    np.testing.assert_array_equal(found.tokens, whole[2])


def test_the_forward_derivative_agrees_with_the_gradient(t5, pairs, whole):
    gradient, loss = whole[0][1], partial(summed_loss, batch=t5.batch(*pairs))
    _, slope = jax.jit(partial(jax.jvp, loss))([t5], [gradient])
    assert float(slope) == pytest.approx(norm_of(gradient) ** 2, rel=1e-3)


def test_the_second_derivative_of_the_loss_is_that_of_the_log_probabilities(t5, pairs, whole):
    batch = t5.batch(*pairs)
    losses = partial(summed_loss, batch=batch), lambda model: -model.log_probs(batch).sum()
    direction = jax.tree.map(lambda x: x / 100, whole[0][1])
    found, expected = (jax.jit(partial(jax.jvp, jax.grad(loss)))([t5], [direction])[1] for loss in losses)
    assert norm_of(jax.tree.map(np.subtract, found, expected)) < 1e-3 * norm_of(expected)


def test_a_model_that_is_opened_again_or_changed_is_not_traced_again(published, t5, pairs):
    traces, batch = [], t5.batch(*pairs)
    loss = jax.jit(lambda model: traces.append(1) or model.loss(batch))
    again, halved = attn_jax.pretrained(published("t5"), target_lang="de"), jax.tree.map(lambda x: x / 2, t5)
    assert loss(t5) == loss(again) != loss(halved)
    assert len(traces) == 1


def test_a_key_turns_dropout_on(t5, pairs):
    loss, batch = jax.jit(Seq2Seq.loss), t5.batch(*pairs)
    first, again, other = (float(loss(t5, batch, jax.random.key(seed))) for seed in (0, 0, 1))
    assert first == again and len({first, other, float(loss(t5, batch))}) == 3


def test_samples_follow_the_models_distribution_and_score_as_they_were_drawn(t5, pairs):
    @jax.jit
    def draw(t5, batch, key):
        found = generate(t5, batch, max_length=3, key=key, n_best=2000, alpha=0.0)
        return found, t5.log_probs(batch.with_targets(found)).sum(-1)

    batch = t5.batch(pairs[0][:2], pairs[1][:2])
    found, totals = draw(t5, batch, jax.random.key(0))
    np.testing.assert_allclose(found.scores, totals, atol=1e-3)
    for tokens, expected in zip(found.tokens[:, :, 0], jax.nn.softmax(t5.logits(batch)[:, 0]), strict=True):
        np.testing.assert_allclose(np.bincount(tokens, minlength=len(expected)) / 2000, expected, atol=0.04)


@pytest.mark.usefixtures("standard_promotion")
def test_a_policy_gradient_inside_one_jit_raises_the_reward(t5, pairs):
    optimizer, batch = optax.adam(0.01), t5.batch(pairs[0][:4])

    @jax.jit
    def step(model, moments, key):
        found = generate(model, batch, max_length=8, key=key, n_best=8)
        reward = (found.tokens[..., :4] % 2 == 0).mean(-1)
        advantage = reward - reward.mean(1, keepdims=True)
        gradient = jax.grad(lambda x: -(advantage * x.log_probs(batch.with_targets(found)).sum(-1)).mean())(model)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(model, changes), moments, reward.mean()

    model, moments, rewards = t5, optimizer.init(t5), []
    for key in jax.random.split(jax.random.key(0), 40):
        model, moments, reward = step(model, moments, key)
        rewards.append(reward)
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2


def test_changed_weights_are_translated_with_saved_and_exported(t5, pairs, tmp_path):
    batch = t5.batch(*pairs)
    tuned = jax.tree.map(lambda w, g: w - 0.2 * g, t5, jax.jit(jax.grad(Seq2Seq.loss))(t5, batch))
    mean = t5.replace(params=jax.tree.map(lambda a, b: (a + b) / 2, t5.params, tuned.params))
    mean.save(tmp_path / "saved")
    assert_trees_close(attn_jax.pretrained(tmp_path / "saved"), mean, atol=0)  # with the same direction and search

    texts = mean.decode(jax.jit(GREEDY)(mean, batch))
    assert texts != t5.decode(jax.jit(GREEDY)(t5, batch))
    settings = {"beam_size": 1, "max_length": 12, "split_sentences": False}
    assert attn_jax.Translator(mean).translate(pairs[0], **settings) == texts
    assert attn_jax.load(tmp_path / "saved", "runtime.engine=ctranslate2").translate(pairs[0], **settings) == texts
    attn_jax.export(mean, tmp_path / "exported", "huggingface")
    assert Theirs(tmp_path / "exported", "t5").translate(pairs[0], num_beams=1) == texts


def test_a_run_and_its_checkpoints_open_as_values(finished_run, pairs):
    model, translator = attn_jax.pretrained(finished_run), attn_jax.load(finished_run)
    assert model.decode(jax.jit(generate)(model, model.batch(pairs[0]))) == translator.translate(pairs[0], plain=True)
    totals = jax.jit(Seq2Seq.log_probs)(model, model.batch(*pairs)).sum(-1)
    assert totals.tolist() == pytest.approx([x.log_probability for x in translator.score(*pairs)], rel=1e-4)
    assert "step 10" in attn_jax.pretrained(finished_run, checkpoint=10).origin
    with pytest.raises(UserError, match=r"this model has no data\.test"):
        attn_jax.evaluation_set(attn_jax.Translator(model))


def test_states_and_attention_are_those_of_transformers_at_any_length(published, t5, pairs):
    theirs, pair = Theirs(published("t5"), "t5"), ([" ".join(pairs[0] * 4)], [pairs[1][0]])
    theirs.model = type(theirs.model).from_pretrained(published("t5"), attn_implementation="eager").eval()
    expected = theirs.model(**theirs.batch(*pair), output_attentions=True, output_hidden_states=True)
    states, weights = jax.jit(lambda x, batch: (x.states(batch), x.attention(batch)))(t5, t5.batch(*pair))
    assert weights["encoder"].shape[-1] > 256
    for found, name in ((states, "hidden_states"), (weights, "attentions")):
        for kind, array in found.items():
            np.testing.assert_allclose(array, torch.stack(expected[f"{kind}_{name}"], 1).detach(), atol=2e-3)
    maps = attn_jax.attention_maps(t5, pair[0][0], pair[1][0])
    np.testing.assert_allclose(maps.cross, weights["cross"][0], atol=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_special_tokens_come_back_on_request(published, pairs, name):
    model, theirs = attn_jax.pretrained(published(name), **KINDS[name].languages), Theirs(published(name), name)
    batch = theirs.batch(*pairs)  # with their prefix or language, EOS and padding
    rows = [ids for ids in batch["input_ids"].tolist() + batch["labels"].tolist() if model.tokenizer.unk_id not in ids]
    assert rows
    for ids in rows:
        text = model.tokenizer.decode(ids, special_tokens=True)
        assert ("</s>" in text, "</s>" in model.tokenizer.decode(ids)) == (True, False)
        assert model.tokenizer.encode([text], special_tokens=True) == [ids]
    assert model.tokenizer.eos_id not in model.tokenizer.encode(["a </s> b"])[0]
    assert all(text.endswith("</s>") for text in model.decode(model.batch(*pairs).target, special_tokens=True))


def test_a_published_models_tokenizer_opens_by_itself(published, pairs):
    expected = Theirs(published("t5"), "t5_1_1").tokenizer(pairs[0], add_special_tokens=False)["input_ids"]
    assert attn_jax.load_tokenizer(published("t5")).encode(pairs[0]) == expected


def test_ones_own_loop_starts_from_the_parent(published, t5, corpus, pairs):
    words = f"train.init_from={published('t5')}", "data.source_lang=en", "data.target_lang=de"
    config = attn_jax.load_config("finetune", *words, f"data.train={corpus / 'train'}")
    for data in (attn_jax.prepare(config), attn_jax.prepare(config, list(zip(*pairs, strict=True)))):
        assert (data.tokenizer.encode(pairs[0]), data.config.model) == (t5.tokenizer.encode(pairs[0]), t5.model.config)
        assert_trees_close(attn_jax.initial_state(data.seq2seq, data.config).weights, t5.params, atol=0)
    with pytest.raises(UserError, match="fresh weights would ignore"):
        attn_jax.initial_state(t5.model, config)


@pytest.mark.parametrize("parent", ["t5", "bart", None])
def test_replacing_a_value_of_a_config_is_like_typing_it(published, corpus, parent):
    words = ["finetune", f"train.init_from={published(parent)}"] if parent else ["small"]
    words += ["data.source_lang=en", "data.target_lang=de", f"data.train={corpus / 'train'}"]
    typed, replaced = attn_jax.load_config(*words, "seed=1"), dataclasses.replace(attn_jax.load_config(*words), seed=1)
    settled = attn_jax.estimate(replaced).config
    assert settled == attn_jax.estimate(typed).config
    assert (settled.train.learning_rate, settled.model.d_model) != (typed.train.learning_rate, typed.model.d_model)
    assert not parent or settled.train.learning_rate == {"t5": 3e-4, "bart": 3e-5}[parent]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t5: t5.batch([]), "the list of sources is empty"),
        (lambda t5: t5.batch(["a", "b"], ["c"]), "2 sources but 1 targets"),
        (lambda t5: t5.batch(["a", "M\udce4dchen"]), r"sources\[1\] is not valid Unicode"),
        (lambda t5: t5.batch(["a", "dog " * 40], length=32), r"sources\[1\] has \d+ tokens, and length is 32"),
        (lambda t5: t5.loss(t5.batch("a")), "this batch has no targets"),
        (lambda t5: jax.jit(generate)(t5, t5.batch("a"), 8), "list it in static_argnames"),
        (lambda t5: generate(t5, t5.batch("a"), num_beams=2), "generate has no setting num_beams"),
        (lambda t5: generate(t5, t5.batch("a"), 8, 4, jax.random.key(0)), "Leave out key or beam_size"),
        (lambda t5: generate(t5, t5.batch("a"), key=jax.random.key(0), temperature=0), "temperature=0 is out of range"),
        (lambda t5: generate(t5, t5.batch("a"), top_k=5), "Pass a key too"),
        (lambda t5: t5.replace(params=t5), "Pass its .params"),
        (lambda t5: attn_jax.Translator(jax.tree.map(lambda x: x[None], t5)), "weights without a device axis"),
        (lambda t5: attn_jax.Translator("runs/demo"), "use attn_jax.load"),
    ],
)
def test_mistakes_are_named(t5, mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(t5)
