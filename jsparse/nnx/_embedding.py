"""A layer that looks up bags of ids in an embedding table."""

from collections.abc import Callable, Mapping
from typing import SupportsIndex

import jax.numpy as jnp
from flax import nnx

from jsparse._common import scalar_checks
from jsparse._common.types import ArrayLike, DTypeLike
from jsparse._ops.embeddings import Mode
from jsparse.nnx._arguments import as_metadata, check_rngs
from jsparse.nnx._bag import Bag
from jsparse.nnx._tensor_train import TTEmbeddingBag  # noqa: F401  (stored pickles look here)

# The default initialiser of `nnx.Embed`.
_DEFAULT_INIT = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class Table(nnx.Param):
    """The `nnx.Param` that holds the table of an `EmbeddingBag`.

    `jsparse.nnx.value_and_grad` gives each variable of this type a `RowSparse` gradient, and
    `jsparse.nnx.Optimizer` gives it a sparse step. The filter `nnx.Not(Table)` leaves it out.
    """


class EmbeddingBag(Bag):
    """An embedding layer that reduces the rows of each bag, or list of ids, to a single row.

    `nnx.grad` gives the table a dense gradient. With `jsparse.nnx.value_and_grad` and
    `jsparse.nnx.Optimizer`, the cost of a training step depends only on the rows that it touches.

    Args:
      num_embeddings: the number of rows in the table.
      features: the length of a row.
      mode: how to reduce a bag: "sum", "mean" or "max".
      dtype: the dtype of the result. The table itself is never cast.
      param_dtype: the dtype of the table.
      embedding_init: a Flax initialiser for the table. The default is that of `nnx.Embed`.
      rngs: the source of the key for `embedding_init`.
      embedding_metadata: Flax metadata for the `Table`, such as its sharding.

    Attributes:
      embedding: a `Table` that holds the array, of shape [num_embeddings, features].

    Example:
      >>> from flax import nnx
      >>> layer = jsparse.nnx.EmbeddingBag(1000, 8, mode="mean", rngs=nnx.Rngs(0))
      >>> layer(jnp.array([[5, 7], [900, -1]])).shape
      (2, 8)
    """

    def __init__(
        self,
        num_embeddings: SupportsIndex,
        features: SupportsIndex,
        *,
        mode: Mode = "sum",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Callable[..., ArrayLike] = _DEFAULT_INIT,
        rngs: nnx.Rngs,
        embedding_metadata: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(num_embeddings, features, mode, dtype, param_dtype)
        op = "EmbeddingBag"
        check_rngs(op, rngs)
        scalar_checks.check_callable(op, "embedding_init", embedding_init, "(key, shape, dtype)")
        metadata = as_metadata(op, "embedding_metadata", embedding_metadata)
        shape = self.num_embeddings, self.features
        table = embedding_init(rngs.params(), shape, self.param_dtype)
        self.embedding: Table = Table(table, **metadata)
