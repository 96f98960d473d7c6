"""Runs the layers of a stack: one after another or, if their weights are stacked, as a loop over one layer.

A loop is traced and compiled once, however deep the stack.

Stacked weights have one entry, such as "6 layers", in place of "layers_0" to "layers_5", and each of its arrays has a
first axis for the layer. They are never stored. They also suit many devices: the host spends microseconds on each array
of each device at every call, which for the 580 arrays of `base` on eight fast GPUs is longer than the update takes.
"""

import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attn_jax.core.model.blocks import SUBLAYERS
from attn_jax.core.model.sublayers import DROPOUT_KEYS
from attn_jax.core.ops.remat import call_layer, keys_of, looped_layer

_STACKED = re.compile(r"(\d+) layers")


def run_layers(stack: Any, x: Array, *shared: Any, train: bool) -> Array:
    """Passes `x` through `stack.layers`, each of which also gets `shared`."""
    weights = stack.get_variable("params", f"{len(stack.layers)} layers")
    if weights is None:
        for layer in stack.layers:
            x = call_layer(layer, x, *shared, train=train, remat=stack.remat)
        return x

    layer = stack.layers[0].clone(parent=None)

    def apply(x: Array, variables: Any) -> tuple[Array, None]:
        return layer.apply(variables, x, *shared, train=train), None

    variables = {"params": weights, DROPOUT_KEYS: _dropout_keys(stack) if stack.has_rng("dropout") else {}}
    return jax.lax.scan(looped_layer(apply, stack.backend, remat=stack.remat), x, variables)[0]


def _dropout_keys(stack: Any) -> dict[str, Any]:
    """Returns, for each part of each layer, the key that Flax's `make_rng` would give it. So a loop changes no mask.

    Flax folds a hash of the module's path into the key, followed by the number of the call.
    """
    key = keys_of(stack)["dropout"]

    def path_hash(*names: Any) -> int:
        return int.from_bytes(hashlib.sha1("".join(names).encode() + b"\x01").digest()[:4])

    hashes = [[path_hash(*key.suffix, layer.name, part) for layer in stack.layers] for part in SUBLAYERS]
    keys = jnp.vectorize(lambda number: jax.random.fold_in(key.rng, number))(np.array(hashes, np.uint32))
    return {part: {"key": own} for part, own in zip(SUBLAYERS, keys, strict=True)}


def stacked(tree: Any) -> Any:
    """Stacks the layers in all dictionaries of weights in `tree`, where they are alike. NumPy's arrays stay NumPy's."""

    def stack(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        names = [f"layers_{index}" for index in range(sum(name.startswith("layers_") for name in node))]
        shapes = [jax.tree.map(np.shape, node.get(name)) for name in names]
        if not names or names[0] not in node or shapes.count(shapes[0]) < len(names):
            return {name: stacked(child) for name, child in node.items()}
        layers = jax.tree.map(lambda *parts: _library_of(parts[0]).stack(parts), *(node[name] for name in names))
        return {name: child for name, child in node.items() if name not in names} | {f"{len(names)} layers": layers}

    return jax.tree.map(stack, tree, is_leaf=lambda node: isinstance(node, dict))


def unstacked(tree: Any) -> Any:
    """Undoes `stacked`, and leaves any other tree as it is."""

    def unstack(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        plain = dict[str, Any]()
        for name, child in node.items():
            if found := _STACKED.fullmatch(name):
                arrays, structure = jax.tree.flatten(child)
                parts = [x if isinstance(x, np.ndarray) else jnp.unstack(x) for x in arrays]
                for at in range(int(found[1])):
                    plain[f"layers_{at}"] = jax.tree.unflatten(structure, [x[at] for x in parts])
            else:
                plain[name] = unstacked(child)
        return plain

    return jax.tree.map(unstack, tree, is_leaf=lambda node: isinstance(node, dict))


def own_axes(path: tuple[Any, ...], weight: Any) -> int:
    """Returns how many axes the weight at this path has in one layer."""
    return weight.ndim - any(_STACKED.fullmatch(str(getattr(entry, "key", ""))) for entry in path)


def _library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp
