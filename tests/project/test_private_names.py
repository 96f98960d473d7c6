"""Names of other libraries that are not public, but that we lean on. Each test names the one place to mend."""

import flax.linen as nn
import jax
import pytest
import tensorflow_datasets as tfds

from attn_jax.core.ops import remat
from attn_jax.devices import hosts
from tests.helpers import ROOT


def test_jax_has_its_store_where_hosts_store_looks():
    assert hosts._store() is None  # until the hosts have joined
    from jaxlib._jax import DistributedRuntimeClient

    for method in ("key_value_set", "key_value_try_get", "key_value_delete", "blocking_key_value_get"):
        assert hasattr(DistributedRuntimeClient, method), f"mend devices/hosts.py: the store has no {method}"


def test_flax_keeps_a_modules_keys_where_remat_keys_of_looks():
    assert list(remat.keys_of(nn.Dropout(0.5).bind({}, rngs={"dropout": jax.random.key(0)}))) == ["dropout"]


def test_flax_keeps_a_key_and_its_path_apart_as_a_loop_over_layers_expects():
    key = remat.keys_of(nn.Dropout(0.5).bind({}, rngs={"dropout": jax.random.key(0)}))["dropout"]
    assert (key.rng, key.suffix) == (jax.random.key(0), ()), "mend core/model/stacks.py"


def test_tensorflow_datasets_has_what_data_tfds_uses():
    from tensorflow_datasets.translate import wmt

    for owner, name in (
        (tfds.core.utils.gcs_utils, "_is_gcs_disabled"),
        (tfds.core.read_only_builder, "builder_from_files"),
        (wmt, "DATASET_MAP"),
    ):
        assert hasattr(owner, name), f"mend corpus/tfds.py: {owner.__name__} has no {name}"
    assert "_is_gcs_disabled" in tfds.core.utils.gcs_utils.is_dataset_on_gcs.__code__.co_names, "mend corpus/tfds.py"


@pytest.mark.parametrize(
    "name", ["jax._src.distributed", "scope.rngs", "_is_gcs_disabled", "read_only_builder", "import DATASET_MAP"]
)
def test_each_stands_in_one_place(name):
    assert sum(path.read_text(encoding="utf-8").count(name) for path in (ROOT / "attn_jax").rglob("*.py")) == 1
