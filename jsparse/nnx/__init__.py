"""Layers for Flax NNX. Import this module by name: `import jsparse.nnx`."""

from importlib.util import find_spec as _find_spec

if _find_spec("flax") is None:
    raise ImportError("jsparse.nnx needs Flax. Run `pip install flax`, or install the `nnx` extra.")

from jsparse.nnx._attention import attention_fn
from jsparse.nnx._embedding import EmbeddingBag, Table
from jsparse.nnx._files import restore, save
from jsparse.nnx._gradient import value_and_grad
from jsparse.nnx._linear import SparseLinear
from jsparse.nnx._migrate import migrate
from jsparse.nnx._optimizer import Optimizer
from jsparse.nnx._prune import finalize, prune
from jsparse.nnx._rewire import rewire
from jsparse.nnx._tensor_train import TTEmbeddingBag
from jsparse.nnx._variables import PatternVariable

__all__ = [
    "EmbeddingBag",
    "Optimizer",
    "PatternVariable",
    "SparseLinear",
    "TTEmbeddingBag",
    "Table",
    "attention_fn",
    "finalize",
    "migrate",
    "prune",
    "restore",
    "rewire",
    "save",
    "value_and_grad",
]
