"""What the layers that look up bags of ids share."""

from typing import SupportsIndex

import jax
import numpy as np
from flax import nnx

from jsparse._common import scalar_checks
from jsparse._common.types import ArrayLike, DTypeLike
from jsparse._ops.embeddings import MODES, Mode, embedding_bag


class Bag(nnx.Module):
    embedding: nnx.Param

    def __init__(
        self,
        num_embeddings: SupportsIndex,
        features: SupportsIndex,
        mode: Mode,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
    ) -> None:
        op = type(self).__name__
        scalar_checks.check_choice(op, "mode", mode, MODES)
        self.num_embeddings = scalar_checks.as_size(op, "num_embeddings", num_embeddings, minimum=1)
        self.features = scalar_checks.as_size(op, "features", features, minimum=1)
        self.mode = mode
        self.dtype: np.dtype | None = (
            None if dtype is None else scalar_checks.as_float_dtype(op, dtype)
        )
        self.param_dtype: np.dtype = scalar_checks.as_float_dtype(op, param_dtype, "param_dtype")

    def __call__(
        self, ids: ArrayLike, offsets: ArrayLike | None = None, *, weights: ArrayLike | None = None
    ) -> jax.Array:
        """Looks up bags of ids, and returns one row for each bag.

        The arguments are those of `jsparse.embedding_bag`.
        """
        table = self.embedding.get_value()
        pooled = embedding_bag(table, ids, offsets, weights=weights, mode=self.mode)
        return pooled if self.dtype is None else pooled.astype(self.dtype)
