"""A model with each Flax layer, and the checkpoints of it that pin each format.

`python tests/support/stored_layers.py VERSION` writes the files of a version. Those of v1 can only
be written by the first release.
"""

import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jsparse
from jsparse.nnx import EmbeddingBag, SparseLinear, TTEmbeddingBag

MASK = np.array([[1, 0, 0, 1], [0, 1, 1, 0], [1, 1, 0, 0], [0, 0, 1, 0]])
IDS = np.array([[1, 5], [0, -1], [4, 4]])
ADAM = optax.adam(0.1)


def folder(version):
    return Path(__file__).parents[1] / "stored" / version / "flax"


def model(seed, mask=MASK):
    """Made of Flax's own containers, so that a pickle of it names nothing in this file."""
    rngs, pattern = nnx.Rngs(seed), jsparse.Pattern.from_mask
    return nnx.Dict(
        bag=EmbeddingBag(6, 4, rngs=rngs),
        train=TTEmbeddingBag(6, 4, [2], mode="mean", rngs=rngs),
        layers=nnx.List(
            [
                SparseLinear(pattern(mask), rngs=rngs),
                SparseLinear(pattern(mask[:2, :2], (2, 2)), use_bias=False, rngs=rngs),
                SparseLinear(pattern(mask.T).dynamic(9), rngs=rngs),
            ]
        ),
    )


def dense_model(seed=0):
    dense = model(seed)
    dense["layers"].extend(nnx.Linear(4, 4, rngs=nnx.Rngs(seed + i)) for i in range(2))
    return dense


def pruned_model(seed=0):
    pruned = dense_model(seed)
    jsparse.nnx.prune(pruned["layers"][3], 0.5)
    jsparse.nnx.finalize(pruned["layers"][3])
    jsparse.nnx.prune(pruned["layers"][4], 0.25, block_shape=(3, 3))
    return pruned


def outputs(model):
    x = model["bag"](IDS) + model["train"](IDS)
    for layer in model["layers"]:
        x = layer(x)
    return x


def adam_step(model, state):
    """A step of optax on the model's state, which is how the first release could use Adam."""
    params = nnx.state(model, nnx.Param)
    grads = nnx.jit(nnx.grad(lambda model: ((outputs(model) - 1) ** 2).sum()))(model)
    updates, state = ADAM.update(grads, state)
    nnx.update(model, optax.apply_updates(params, updates))
    return state


def dynamic_step(layer, optimizer):
    optimizer.update(layer, nnx.grad(lambda layer: (layer(np.float32(MASK)) ** 2).sum())(layer))


def write_v1(path):
    path.mkdir(parents=True)
    trained = model(0)
    adam = adam_step(trained, ADAM.init(nnx.state(trained, nnx.Param)))
    dynamic = nnx.clone(trained["layers"][2])
    optimizer = nnx.Optimizer(dynamic, ADAM, wrt=nnx.Param)
    dynamic_step(dynamic, optimizer)
    state = nnx.state(trained)
    trees = {
        "state": {"model": state, "adam": adam},
        "params": nnx.state(trained, nnx.Param),
        "pure": nnx.to_pure_dict(state),
        "dynamic": {"model": nnx.state(dynamic), "optimizer": nnx.state(optimizer)},
    }
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tree in trees.items():
            checkpointer.save(path / name, tree)
    pickled = {"module": trained, "split": nnx.split(trained), "pure": trees["pure"], "adam": adam}
    for name, tree in pickled.items():
        (path / f"{name}.pickle").write_bytes(pickle.dumps(jax.tree.map(np.asarray, tree)))

    expected = {"outputs": outputs(trained).tolist()}
    adam_step(trained, adam)
    dynamic_step(dynamic, optimizer)
    expected["after a step"] = outputs(trained).tolist()
    expected["dynamic after a step"] = dynamic.matrix.to_dense().tolist()
    (path / "expected.json").write_text(json.dumps(expected) + "\n")


def write_v2(path):
    path.mkdir(parents=True)
    pruned = pruned_model()
    jsparse.nnx.save(pruned, path / "model.npz")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "state", nnx.state(pruned))
    (path / "module.pickle").write_bytes(pickle.dumps(jax.tree.map(np.asarray, pruned)))
    (path / "expected.json").write_text(json.dumps(outputs(pruned).tolist()) + "\n")


if __name__ == "__main__":
    {"v1": write_v1, "v2": write_v2}[sys.argv[1]](folder(sys.argv[1]).absolute())
