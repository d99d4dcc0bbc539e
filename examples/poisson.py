"""Recovers the conductivity of a plate from its temperatures, through a finite-element solver.

The temperature u solves -div(k grad u) = f on the unit square, and is 0 on its edge. The plate is
cut into regions, each with an unknown k. Every step assembles the stiffness matrix inside `jit`,
solves with conjugate gradients, and differentiates the misfit with respect to k.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags

import jsparse

_CELLS = flags.DEFINE_integer("cells", 48, "Square elements along each side.", lower_bound=2)
_REGIONS = flags.DEFINE_integer("regions", 4, "Regions along each side.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 300, "Steps of gradient descent.", lower_bound=1)

# The stiffness of a bilinear element with k = 1, whose corners are numbered around it.
ELEMENT = np.array([[4, -1, -2, -1], [-1, 4, -1, -2], [-2, -1, 4, -1], [-1, -2, -1, 4]]) / 6


class Mesh(NamedTuple):
    corners: np.ndarray  # [elements, 4]: the nodes of each element
    regions: np.ndarray  # [elements]
    is_free: np.ndarray  # [nodes]: False on the edge
    shape: np.ndarray  # [free nodes]: sin(pi x) sin(pi y), the solution for k = 1


def build_mesh(cells: int, regions: int) -> Mesh:
    nodes = np.arange((cells + 1) ** 2).reshape(cells + 1, -1)
    corners = np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], axis=-1)
    band = np.arange(cells) * regions // cells
    wave = np.sin(np.pi * np.arange(1, cells) / cells)
    return Mesh(
        corners.reshape(-1, 4),
        np.add.outer(band * regions, band).ravel(),
        np.pad(np.ones((cells - 1, cells - 1), bool), 1).ravel(),
        np.outer(wave, wave).ravel(),
    )


def stiffness(mesh: Mesh, k: jax.Array) -> jsparse.CSR:
    """The mesh is concrete, so the pattern is worked out once, while the step is traced."""
    rows, cols = np.repeat(mesh.corners, 4, axis=1).ravel(), np.tile(mesh.corners, 4).ravel()
    values = jnp.outer(k[mesh.regions], ELEMENT.ravel()).ravel()
    whole = jsparse.CSR.from_coo(rows, cols, values, (len(mesh.is_free),) * 2).sum_duplicates()
    return whole[mesh.is_free][:, mesh.is_free]


def temperatures(mesh: Mesh, log_k: jax.Array) -> jax.Array:
    K = stiffness(mesh, jnp.exp(log_k))
    load, diagonal = 2 * np.pi**2 * mesh.shape / len(mesh.corners), K.diagonal()
    return jax.scipy.sparse.linalg.cg(K, load, M=lambda r: r / diagonal, tol=1e-12)[0]


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    if _REGIONS.value > _CELLS.value:
        raise app.UsageError("--regions must be at most --cells.")
    mesh, rng = build_mesh(_CELLS.value, _REGIONS.value), np.random.default_rng(0)
    solve = jax.jit(functools.partial(temperatures, mesh))
    log_k, truth = jnp.zeros(_REGIONS.value**2), rng.uniform(-1, 1, _REGIONS.value**2)
    error = np.abs(solve(log_k) - mesh.shape).max()
    print(f"With k = 1, the solution has an error of {error:.1e} from the exact one.")
    measured = solve(truth)

    @jax.jit
    @jax.value_and_grad
    def misfit(log_k: jax.Array) -> jax.Array:
        return jnp.mean((solve(log_k) - measured) ** 2)

    direction, h = rng.standard_normal(len(log_k)), 1e-5
    slope = (misfit(log_k + h * direction)[0] - misfit(log_k - h * direction)[0]) / (2 * h)
    difference = abs(misfit(log_k)[1] @ direction / slope - 1)
    print(f"The gradient differs from finite differences by {difference:.1e} of their size.")

    optimizer = optax.adam(optax.cosine_decay_schedule(0.2, _STEPS.value), b2=0.95)
    state, update = optimizer.init(log_k), jax.jit(optimizer.update)
    for _ in range(_STEPS.value):
        updates, state = update(misfit(log_k)[1], state)
        log_k += updates
    worst = 100 * np.abs(np.exp(log_k - truth) - 1).max()
    print(f"After {_STEPS.value} steps, the worst coefficient is {worst:.2f}% off.")


if __name__ == "__main__":
    app.run(main)
