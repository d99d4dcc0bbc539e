"""An optimizer for a Flax model, which gives each table a sparse step and the rest to optax."""

from typing import Any

import jax
import optax  # type: ignore[import-untyped]
from flax import nnx

from jsparse import optim
from jsparse._common import checks
from jsparse._common.types import PyTree
from jsparse._formats.row_sparse import RowSparse
from jsparse.nnx._arguments import as_predicate, check_model
from jsparse.nnx._embedding import Table


class Optimizer(nnx.Optimizer):
    """An `nnx.Optimizer` that updates only the touched rows of each `Table`, and the other
    parameters with optax.

    The tables are updated in place if the jitted step donates the model and the optimizer.

    Args:
      model: the module to train.
      tx: an optax optimizer. It never sees the tables, so clip all gradients together with
        `jsparse.optim.clip_by_global_norm` before `update`.
      tables: an optimizer from `jsparse.optim`, for the tables.
      wrt: a filter for the variables to train, tables included. Give `value_and_grad` the same.

    Attributes:
      tx: the optax optimizer.
      wrt: a filter for the variables that `tx` trains, which leaves out the tables.
      opt_state: the state of `tx`.
      tables: the optimizer of the tables.
      table_state: the state of `tables`.
      step: the number of updates so far.

    Example:
      >>> import optax
      >>> from flax import nnx
      >>> zeros = nnx.initializers.zeros
      >>> layer = jsparse.nnx.EmbeddingBag(3, 1, embedding_init=zeros, rngs=nnx.Rngs(0))
      >>> optimizer = jsparse.nnx.Optimizer(layer, optax.adam(0.1), tables=jsparse.optim.sgd(0.5))
      >>> _, grads = jsparse.nnx.value_and_grad(lambda layer: layer([[2]]).sum())(layer)
      >>> _ = optimizer.update(layer, grads)
      >>> print(layer.embedding[...].ravel())
      [ 0.   0.  -0.5]
    """

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        *,
        tables: optim.Optimizer,
        wrt: nnx.filterlib.Filter = nnx.Param,
    ) -> None:
        op = "Optimizer"
        check_model(op, model)
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            fix = " One from jsparse.optim goes in tables." * isinstance(tx, optim.Optimizer)
            raise TypeError(f"{op}: tx must be an optax optimizer, got {checks.describe(tx)}.{fix}")
        if not isinstance(tables, optim.Optimizer):
            raise TypeError(
                f"{op}: tables must be an optimizer from jsparse.optim, such as "
                f"jsparse.optim.adagrad(0.1), got {checks.describe(tables)}."
            )
        as_predicate(op, "wrt", wrt, "nnx.Param")
        super().__init__(model, tx, wrt=nnx.All(wrt, nnx.Not(Table)), graph=True)
        self.tables = nnx.static(tables)
        self._table_filter = nnx.All(wrt, Table)
        trained = nnx.state(model, self._table_filter, graph=True)
        state = jax.tree.map(_as_opt_state, tables.init(trained), is_leaf=_is_variable)
        self.table_state = nnx.data(state)

    def update(
        self,
        model: nnx.Module,
        grads: nnx.State,
        /,
        *,
        key: jax.Array | None = None,
        **kwargs: object,
    ) -> optax.Updates:
        """Takes one step, which changes the model and the optimizer in place.

        Args:
          model: the module that the optimizer was made for.
          grads: its gradient, from `jsparse.nnx.value_and_grad`.
          key: a PRNG key, to round half-precision tables and their state stochastically.
          **kwargs: extra arguments for `tx.update`.

        Returns:
          The updates that `tx` gave, which do not include the tables.
        """
        op = "Optimizer.update"
        check_model(op, model)
        if not isinstance(grads, nnx.State):
            raise TypeError(
                f"{op}: grads must be an nnx.State, the second result of "
                f"jsparse.nnx.value_and_grad(f), got {checks.describe(grads)}."
            )
        trained = nnx.state(model, self._table_filter, graph=True)
        given = dict(nnx.to_flat_state(grads))
        sparse = nnx.map_state(lambda path, _: _row_sparse(op, path, given.get(path)), trained)
        # Nothing is changed until both optimizers have accepted their gradients.
        tables, state = self.tables.step(
            nnx.as_pure(trained), sparse, nnx.as_pure(self.table_state), key
        )
        updates = super().update(model, grads, **kwargs)
        nnx.update(model, tables)
        nnx.update(self.table_state, nnx.state(state, graph=True))
        return updates


def _is_variable(node: PyTree) -> bool:
    return isinstance(node, nnx.Variable)


def _as_opt_state(leaf: nnx.Variable | jax.Array) -> nnx.OptState:
    """Wraps an array of the tables' state, with the names of the mesh axes that shard its table."""
    if not isinstance(leaf, nnx.Variable):
        return nnx.OptArray(leaf)
    array, metadata = leaf.get_raw_value(), leaf.get_metadata()
    kept: dict[str, Any] = {
        name: metadata[name] for name in ("mesh", "sharding_rules") if name in metadata
    }
    # Row-wise state has only the table's first axis.
    if isinstance(sharding := metadata.get("out_sharding"), jax.NamedSharding):
        kept["out_sharding"] = sharding.update(spec=jax.P(*sharding.spec[: array.ndim]))
    elif sharding is not None:
        kept["out_sharding"] = tuple(sharding)[: array.ndim]
    return nnx.OptVariable(array, eager_sharding=False, **kept)


def _row_sparse(op: str, path: tuple[Any, ...], grad: Any) -> RowSparse:
    grad = grad.get_raw_value() if isinstance(grad, nnx.Variable) else grad
    if isinstance(grad, RowSparse):
        return grad
    name = ".".join(map(str, path))
    if grad is None:
        raise ValueError(
            f"{op}: grads has nothing for the table {name}. Differentiate it too, or freeze it by "
            "leaving it out of the optimizer's wrt."
        )
    raise TypeError(
        f"{op}: the gradient of the table {name} must be a RowSparse, got {checks.describe(grad)}. "
        "Use jsparse.nnx.value_and_grad in place of Flax's, whose gradient costs the whole table."
    )
