"""A layer that looks up bags of ids in a tensor-train table."""

from typing import SupportsIndex

import jax.numpy as jnp
from flax import nnx

from jsparse._common import checks
from jsparse._common.types import DTypeLike, Scalar
from jsparse._formats.tensor_train import TTEmbedding
from jsparse._formats.tt_shapes import Sizes
from jsparse._ops.embeddings import Mode
from jsparse.nnx._arguments import check_rngs
from jsparse.nnx._bag import Bag
from jsparse.nnx._views import ParamView, viewed


class _TensorTrain(nnx.Module):
    """A `TTEmbedding` with a variable for each array, since Flax needs a `Param` to hold one."""

    def __init__(self, table: TTEmbedding) -> None:
        self.cores = nnx.List[nnx.Param]()
        self.hot_rows: nnx.Param | None = nnx.data(None)
        self._cache: nnx.Variable | None = nnx.data(None)
        self.write(table)

    def read(self) -> TTEmbedding:
        cores = tuple(core.get_value() for core in self.cores)
        cache = (None if own is None else own.get_value() for own in (self.hot_rows, self._cache))
        return TTEmbedding._unchecked(self.num_rows, cores, *cache)

    def write(self, table: TTEmbedding) -> None:
        if not isinstance(table, TTEmbedding):
            got = checks.describe(table)
            raise TypeError(f"TTEmbeddingBag: embedding must be a TTEmbedding, got {got}.")
        self.num_rows = table.num_rows
        if len(self.cores) != len(table.cores):
            self.cores = nnx.List(map(nnx.Param, table.cores))
        for variable, core in zip(self.cores, table.cores, strict=True):
            variable.set_value(core)
        self.hot_rows = None if table.hot_rows is None else nnx.Param(table.hot_rows)
        self._cache = None if table._cache is None else nnx.Variable(table._cache)


def _table_view(_: nnx.Module, stored: _TensorTrain | nnx.Param) -> nnx.Param:
    is_format_1 = isinstance(stored, nnx.Param)
    return stored if is_format_1 else ParamView.of(stored, stored.read, stored.write)  # type: ignore[return-value]


class TTEmbeddingBag(Bag):
    """Like `EmbeddingBag`, but with the table compressed as a `TTEmbedding`.

    The parameters are the table's cores, the few small arrays from which its rows are computed. Any
    optimizer can train them.

    Args:
      num_embeddings: the number of rows in the table.
      features: the length of a row.
      ranks: the inner sizes of the product of the cores, as for `TTEmbedding.create`.
      row_factors: as for `TTEmbedding.create`.
      dim_factors: as for `TTEmbedding.create`.
      variance: the mean square of the table's initial elements. The default is `1 / features`.
      mode: how to reduce a bag: "sum", "mean" or "max".
      dtype: the dtype of the result.
      param_dtype: the dtype of the cores.
      rngs: the source of the key for the initial cores.

    Attributes:
      embedding: a `Param` that holds the `TTEmbedding`. Read it with `get_value()`. The layer's
        state and its gradient have a `Param` for each core, at `embedding.cores`.

    Example:
      >>> from flax import nnx
      >>> layer = jsparse.nnx.TTEmbeddingBag(1_000_000, 64, ranks=8, rngs=nnx.Rngs(0))
      >>> layer(jnp.array([[5, 7], [999_999, -1]])).shape
      (2, 64)

    References:
      Yin et al., "TT-Rec: Tensor Train Compression for Deep Learning Recommendation Models", 2021.
    """

    embedding: nnx.Param[TTEmbedding] = viewed("embedding", _table_view)

    def __init__(
        self,
        num_embeddings: SupportsIndex,
        features: SupportsIndex,
        ranks: SupportsIndex | Sizes,
        *,
        row_factors: Sizes | None = None,
        dim_factors: Sizes | None = None,
        variance: Scalar | None = None,
        mode: Mode = "sum",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(num_embeddings, features, mode, dtype, param_dtype)
        check_rngs("TTEmbeddingBag", rngs)
        table = TTEmbedding.create(
            rngs.params(),
            self.num_embeddings,
            self.features,
            ranks,
            row_factors=row_factors,
            dim_factors=dim_factors,
            variance=variance,
            dtype=self.param_dtype,
        )
        self.embedding = _TensorTrain(table)  # type: ignore[assignment]
