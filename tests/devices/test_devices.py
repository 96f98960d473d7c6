import itertools
from types import SimpleNamespace

import jax
import pytest

from attn_jax.batches.stream import prefetch
from attn_jax.config.schema import RuntimeConfig
from attn_jax.core.model.config import ModelConfig
from attn_jax.devices import choice
from attn_jax.devices.runtime import matrix_rate
from attn_jax.errors import UserError

CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5")
T4, H100, AMD = (
    SimpleNamespace(platform="gpu", device_kind="GPU", compute_capability=c) for c in ("7.5", "9.0", "gfx90a")
)


@pytest.fixture
def with_cudnn(monkeypatch):
    monkeypatch.setattr("jax.nn.dot_product_attention", lambda q, k, v, implementation: q)


@pytest.mark.usefixtures("with_cudnn")
@pytest.mark.parametrize(
    ("device", "runtime", "model", "expected"),
    [
        (CPU, {}, {}, "precision: float32; attention: xla"),
        (CPU, {"precision": "bfloat16_products"}, {}, "precision: float32; attention: xla"),  # but for training
        (TPU, {}, {}, "precision: bfloat16; attention: xla"),
        (
            T4,
            {},
            {},
            "precision: float32; attention: xla (cuDNN needs an NVIDIA GPU of compute capability 8.0 or more)",
        ),
        (
            AMD,
            {},
            {},
            "precision: float32; attention: xla (cuDNN needs an NVIDIA GPU of compute capability 8.0 or more)",
        ),
        (H100, {}, {}, "precision: bfloat16; attention: cudnn"),
        (H100, {"attention": "xla"}, {}, "precision: bfloat16; attention: xla"),
        (H100, {"precision": "float32"}, {}, "precision: float32; attention: xla (cuDNN needs bfloat16)"),
        (H100, {}, {"d_k": 16}, "precision: bfloat16; attention: plain (fused attention needs d_k = d_v)"),
    ],
)
def test_precision_and_attention_suit_the_device(device, runtime, model, expected):
    chosen = choice.choose_runtime(RuntimeConfig(**runtime), ModelConfig(**model), [device] * 2)
    assert str(chosen) == f"devices: 2 x {device.device_kind}; {expected}"


@pytest.mark.parametrize(("heads", "expected"), [(4, "cudnn"), (2, "xla (cuDNN refused: The head dim must be <= 128)")])
def test_a_head_size_that_cudnn_refuses_falls_back_with_its_reason(monkeypatch, heads, expected):
    def up_to_128(q, k, v, implementation):
        if q.shape[-1] > 128:
            raise NotImplementedError("The head dim must be <= 128.")
        return q

    monkeypatch.setattr("jax.nn.dot_product_attention", up_to_128)
    assert str(choice.choose_runtime(RuntimeConfig(), ModelConfig(num_heads=heads), [H100])).endswith(f": {expected}")


@pytest.mark.parametrize(("attention", "model"), [("cudnn", {}), ("xla", {"d_k": 16})])
def test_a_forced_back_end_that_cannot_run_is_refused(attention, model):
    with pytest.raises(UserError, match=f"runtime.attention={attention} cannot run"):
        choice.choose_runtime(RuntimeConfig(attention=attention), ModelConfig(**model), [CPU])


def test_a_busy_moment_does_not_lower_the_matrix_rate(monkeypatch):
    runtime = choice.choose_runtime(RuntimeConfig(), ModelConfig(), jax.devices()[:1])

    def rate(slow_ticks):
        clock = itertools.accumulate(itertools.chain([0.008] * slow_ticks, itertools.repeat(0.004)))
        monkeypatch.setattr("attn_jax.devices.runtime.time", SimpleNamespace(perf_counter=clock.__next__))
        return matrix_rate(runtime)

    assert rate(slow_ticks=20) == pytest.approx(rate(slow_ticks=0))


def test_prefetch_keeps_the_order_and_passes_errors_on():
    items = prefetch(12 // (4 - n) for n in itertools.count())
    assert list(itertools.islice(items, 4)) == [3, 4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(items)
