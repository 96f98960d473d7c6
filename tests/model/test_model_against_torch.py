"""PyTorch's own layers, given our weights, judge the logits and the gradients."""

import jax
import numpy as np
import pytest

from tests.helpers import VOCAB, assert_trees_close, random_rows, small_model

torch = pytest.importorskip("torch")


def torch_weights(stack, *, decoder):
    """Our weights under the names of `nn.TransformerEncoder` or `nn.TransformerDecoder`."""
    named = {}

    def linear(name, *ours, suffixes=(".weight", ".bias")):
        named[name + suffixes[0]] = torch.cat([dense["kernel"] for dense in ours], dim=1).T
        named[name + suffixes[1]] = torch.cat([dense["bias"] for dense in ours])

    def norm(name, ours):
        named[f"{name}.weight"], named[f"{name}.bias"] = ours["scale"], ours["bias"]

    for index in range(2):
        layer, prefix = stack[f"layers_{index}"], f"layers.{index}."
        sublayers = ["self_attention", *["cross_attention"] * decoder, "feed_forward"]
        for number, sublayer in enumerate(sublayers, 1):
            norm(f"{prefix}norm{number}", layer[f"{sublayer}_norm"]["norm"])
        attentions = [("self_attn", "self_attention", ["qkv"]), ("multihead_attn", "cross_attention", ["q", "kv"])]
        for theirs, ours, parts in attentions[: 1 + decoder]:
            linear(f"{prefix}{theirs}.in_proj", *(layer[ours][part] for part in parts), suffixes=("_weight", "_bias"))
            linear(f"{prefix}{theirs}.out_proj", layer[ours]["out"])
        linear(f"{prefix}linear1", layer["feed_forward"]["hidden"])
        linear(f"{prefix}linear2", layer["feed_forward"]["out"])
    if "final_norm" in stack:
        norm("norm", stack["final_norm"])
    return named


def torch_logits(config, params, source, target, source_padding):
    d_model, pre_norm = config.d_model, config.norm == "pre"
    activation = getattr(torch.nn.functional, config.activation.replace("swish", "silu"))
    layer = (d_model, config.num_heads, config.d_ff, 0.0, activation)
    options = {"batch_first": True, "norm_first": pre_norm}
    final_norm = torch.nn.LayerNorm(d_model) if pre_norm else None
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(*layer, **options), 2, final_norm, False)
    decoder = torch.nn.TransformerDecoder(torch.nn.TransformerDecoderLayer(*layer, **options), 2, final_norm)

    def with_positions(embedded, name):
        length = embedded.shape[1]
        angles = torch.arange(length)[:, None] / 10000 ** (torch.arange(0, d_model, 2) / d_model)
        waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        return embedded * d_model**0.5 + (params[name]["positions"][:length] if name in params else waves)

    def call(stack, name, *inputs, **masks):
        weights = torch_weights(params[name], decoder=name == "decoder")
        return torch.func.functional_call(stack, weights, inputs, masks, strict=True)

    embedding = params["embedding"]
    x = with_positions(embedding[source], "encoder_input")
    memory = call(encoder, "encoder", x, src_key_padding_mask=source_padding)
    y = with_positions(torch.nn.functional.pad(embedding[target[:, :-1]], (0, 0, 1, 0)), "decoder_input")
    future = torch.nn.Transformer.generate_square_subsequent_mask(y.shape[1])
    hidden = call(decoder, "decoder", y, memory, tgt_mask=future, memory_key_padding_mask=source_padding)
    return hidden @ embedding.T + params.get("bias", 0)


@pytest.mark.parametrize(
    "settings",
    [{}, {"norm": "pre", "activation": "swish"}, {"positions": "learned", "activation": "gelu", "output_bias": True}],
    ids=["paper", "pre-norm", "learned-positions"],
)
def test_logits_loss_and_gradients_match(settings):
    model, params = small_model(**settings)
    rng = np.random.default_rng(1)
    source, source_segments = random_rows(rng, [[7], [3], [5]], 7)
    target, target_segments = random_rows(rng, [[2], [6], [4]], 6)
    batch = (source, target, source_segments, target_segments)

    def ours(params):
        loss = model.apply({"params": params}, *batch, smoothing=0.1, chunk_tokens=8, method="loss")
        return loss.smoothed, model.apply({"params": params}, *batch)

    with jax.default_matmul_precision("highest"):
        (loss, logits), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(params)

    leaves = jax.tree.map(lambda x: torch.tensor(np.asarray(x), requires_grad=True), params)
    source, target, source_segments, target_segments = (torch.tensor(np.asarray(x)).long() for x in batch)
    real = target_segments > 0
    expected = torch_logits(model.config, leaves, source, target, source_segments == 0)[real]
    expected_loss = torch.nn.functional.cross_entropy(expected, target[real], label_smoothing=0.1, reduction="sum")
    expected_loss.backward()

    assert expected.shape == (12, VOCAB)
    np.testing.assert_allclose(np.asarray(logits)[real.numpy()], expected.detach(), atol=1e-4, rtol=0)
    np.testing.assert_allclose(loss, expected_loss.item(), atol=1e-4, rtol=0)
    assert_trees_close(gradient, jax.tree.map(lambda x: x.grad.numpy(), leaves), atol=1e-4)
