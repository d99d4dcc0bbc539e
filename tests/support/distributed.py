"""A training step on four devices. As a script, it is one of two processes that have two each."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import jsparse

from support.matrices import Sample, normal

OPT = jsparse.optim.adagrad(0.1, initial_accumulator=1.0)


def inputs():
    """A table, a layer over its pooled rows, and a batch of ids."""
    ids = np.random.default_rng(0).integers(-1, 40, (8, 3), dtype=np.int32)
    return normal(40, 8), Sample((2, 3)).sparse(), ids


def step(table, layer, ids):
    def loss(pooled, layer):
        return jnp.tanh(pooled @ layer).sum()

    dpooled, dlayer = jax.grad(loss, (0, 1))(jsparse.embedding_bag(table, ids), layer)
    params = table, layer
    return OPT.step(params, (jsparse.RowSparse(ids, dpooled), dlayer), OPT.init(params))[0]


def main(address, process, output):
    # Gloo would otherwise listen on whichever address the host's name has.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
    )
    results = {}
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        mesh = jax.make_mesh((4,), ("x",), (kind,))
        table, layer, ids = inputs()
        table, ids = (
            jax.make_array_from_callback(a.shape, NamedSharding(mesh, P("x")), a.__getitem__)
            for a in (table, ids)
        )
        with jax.set_mesh(mesh):
            table, layer = jax.jit(step)(table, layer, ids)
        results[f"{kind.name} rows"] = np.vstack([s.data for s in table.addressable_shards])
        results[f"{kind.name} layer"] = layer.values.addressable_data(0)
    np.savez(output, **results)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
