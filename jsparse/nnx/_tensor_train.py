"""A layer that looks up bags of ids in a tensor-train table."""

from typing import SupportsIndex

import jax.numpy as jnp
from flax import nnx

from jsparse._common.types import DTypeLike, Scalar
from jsparse._formats.tensor_train import TTEmbedding
from jsparse._formats.tt_shapes import Sizes
from jsparse._ops.embeddings import Mode
from jsparse.nnx._arguments import check_rngs
from jsparse.nnx._bag import Bag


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
      embedding: a `Param` that holds the `TTEmbedding`. Read it with `get_value()`.

    Example:
      >>> from flax import nnx
      >>> layer = jsparse.nnx.TTEmbeddingBag(1_000_000, 64, ranks=8, rngs=nnx.Rngs(0))
      >>> layer(jnp.array([[5, 7], [999_999, -1]])).shape
      (2, 64)

    References:
      Yin et al., "TT-Rec: Tensor Train Compression for Deep Learning Recommendation Models", 2021.
    """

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
        self.embedding: nnx.Param[TTEmbedding] = nnx.Param(table)
