"""Layouts: boolean NumPy masks with one element per block, for `Pattern.from_mask`.

Shapes count blocks. In a layer `x @ A`, rows are inputs and columns are outputs. In attention,
rows are queries and columns are keys.

A mask takes a byte for every block, stored or not. With `sparse=True`, each layout is instead a
boolean SciPy `csr_array` with the same blocks, at a cost that follows their number. For both
kinds, `a + b` is the union and `a * b` the intersection.
"""

from jsparse.layouts._attention import (
    causal,
    from_predicate,
    global_tokens,
    sliding_window,
    strided,
)
from jsparse.layouts._mixing import mix_factor
from jsparse.layouts._random import balanced, barabasi_albert, random, watts_strogatz

__all__ = [
    "balanced",
    "barabasi_albert",
    "causal",
    "from_predicate",
    "global_tokens",
    "mix_factor",
    "random",
    "sliding_window",
    "strided",
    "watts_strogatz",
]
