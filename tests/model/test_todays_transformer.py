"""Rotary positions, RMSNorm, SwiGLU and QK-norm, against the layers of transformers' Llama and Qwen3."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaModel, Qwen3Config, Qwen3Model

import attn_jax
from attn_jax.core.model.inspection import forward_flops
from attn_jax.core.update.optimizer import scale_by_muon
from tests.helpers import VOCAB, small_model

TODAYS = {"positions": "rotary", "norm_type": "rms", "activation": "swiglu", "qk_norm": True}


def their_weights(decoder):
    weights = {"norm.weight": decoder["final_norm"]["scale"]}
    for index in range(len(decoder) - 1):
        layer, name = decoder[f"layers_{index}"], f"layers.{index}"
        attention, feed_forward = layer["self_attention"], layer["feed_forward"]
        dense = {"self_attn.o": attention["out"], "mlp.gate": feed_forward["hidden"]}
        dense |= {"mlp.up": feed_forward["gated"], "mlp.down": feed_forward["out"]}
        for place, letter in enumerate("qkv"):
            dense[f"self_attn.{letter}"] = {key: np.split(x, 3, -1)[place] for key, x in attention["qkv"].items()}
        for part, own in dense.items():
            weights |= {f"{name}.{part}_proj.weight": own["kernel"].T, f"{name}.{part}_proj.bias": own["bias"]}
        weights[f"{name}.input_layernorm.weight"] = layer["self_attention_norm"]["norm"]["scale"]
        weights[f"{name}.post_attention_layernorm.weight"] = layer["feed_forward_norm"]["norm"]["scale"]
        if "query_norm" in attention:
            weights[f"{name}.self_attn.q_norm.weight"] = attention["query_norm"]["scale"]
            weights[f"{name}.self_attn.k_norm.weight"] = attention["key_norm"]["scale"]
    return {name: torch.tensor(np.array(x)) for name, x in weights.items()}


@pytest.mark.parametrize(("their_config", "their_model"), [(LlamaConfig, LlamaModel), (Qwen3Config, Qwen3Model)])
def test_the_decoder_and_its_gradient_are_theirs(their_config, their_model):
    model, params = small_model(**TODAYS | {"norm": "pre", "qk_norm": their_model is Qwen3Model})
    decoder = jax.device_get(params["decoder"])
    for layer in (decoder["layers_0"], decoder["layers_1"]):
        del layer["cross_attention"], layer["cross_attention_norm"]
        for dense in layer["feed_forward"].values() if their_model is Qwen3Model else ():  # which has no biases there
            dense["bias"] = 0 * dense["bias"]
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    theirs = their_model(their_config(**sizes, attention_bias=True, mlp_bias=True))
    assert theirs.load_state_dict(their_weights(decoder), strict=False).missing_keys == ["embed_tokens.weight"]

    x = np.random.default_rng(0).normal(size=(2, 40, 16)).astype(np.float32)
    their_x = torch.tensor(x, requires_grad=True)
    expected = theirs(inputs_embeds=their_x).last_hidden_state
    expected.sin().sum().backward()

    def total(x):
        y = attn_jax.Decoder(model.config, backend="xla").apply({"params": decoder}, x)
        return jnp.sin(y).sum(), y

    gradient, found = jax.jit(jax.grad(total, has_aux=True))(x)
    np.testing.assert_allclose(found, expected.detach(), atol=2e-5)
    np.testing.assert_allclose(gradient, their_x.grad, atol=2e-4)


def test_cross_attention_norms_each_heads_queries_and_keys_and_turns_none():
    model, params = small_model(**TODAYS)
    own = jax.device_get(params["decoder"]["layers_0"]["cross_attention"])
    x, memory = (jax.random.normal(jax.random.key(length), (2, length, 16)) for length in (3, 5))

    def dense(name, x):
        return torch.tensor(np.array(x) @ own[name]["kernel"] + own[name]["bias"])

    def normed(name, x):
        return torch.nn.functional.rms_norm(x, [8], torch.tensor(own[name]["scale"]), 1e-5)

    q, k, v = (y.unflatten(-1, (2, 8)).transpose(1, 2) for y in (dense("q", x), *dense("kv", memory).chunk(2, -1)))
    heads = torch.nn.functional.scaled_dot_product_attention(normed("query_norm", q), normed("key_norm", k), v)
    found = jax.jit(attn_jax.CrossAttention(model.config).apply)({"params": own}, x, memory)
    np.testing.assert_allclose(found, dense("out", heads.transpose(1, 2).flatten(2).numpy()), atol=1e-5)


def test_they_can_be_packed_and_cached():
    attn_jax.check_model(small_model(**TODAYS, encoder_layers=1, decoder_layers=1)[0])


def test_with_rotary_positions_the_encoder_sees_distances_alone():
    model, params = small_model(**TODAYS)
    layer, x = attn_jax.EncoderLayer(model.config), jax.random.normal(jax.random.key(0), (1, 6, 16))
    apply, positions = jax.jit(partial(layer.apply, {"params": params["encoder"]["layers_0"]}, x, None)), np.arange(6)
    np.testing.assert_allclose(apply(positions[None] + 100), apply(positions[None]), atol=1e-4)
    assert np.abs(apply(2 * positions[None]) - apply(positions[None])).max() > 1e-2


def test_bfloat16_stays_bfloat16_and_muon_takes_swiglus_matrices_one_by_one():
    model, params = small_model(**TODAYS)
    tokens = jnp.ones((1, 4), int)
    encode = partial(model.clone(dtype=jnp.bfloat16).apply, method="encode")
    assert jax.eval_shape(encode, {"params": params}, tokens, tokens).dtype == jnp.bfloat16

    own = params["encoder"]["layers_0"]["feed_forward"]
    kernels, muon = {name: {"kernel": x["kernel"]} for name, x in own.items()}, scale_by_muon(model.config, jnp.float32)
    for change in jax.tree.leaves(jax.jit(muon.update)(kernels, muon.init(kernels))[0]):
        singular_values = np.linalg.svd(change / (0.2 * 24**0.5), compute_uv=False)
        assert 0.6 < singular_values.min() < singular_values.max() < 1.25


def test_the_flops_count_swiglus_third_matrix():
    model, params = small_model(**TODAYS)
    weights = sum(x.size for x in jax.tree.leaves(params) if x.ndim == 2)
    assert forward_flops(model.config, VOCAB, 1, 1) == 2 * weights


@pytest.mark.parametrize(("word", "message"), [("model.d_k=3", "even"), ("model.position_merge=concat", "nothing to")])
def test_what_rotary_positions_cannot_do_is_refused(word, message):
    with pytest.raises(attn_jax.UserError, match=message):
        attn_jax.load_config("demo", "model.positions=rotary", word)
