"""Layouts: boolean NumPy masks with one element per block, for `Pattern.from_mask`.

Shapes count blocks. In a layer `x @ A`, rows are inputs and columns are outputs.
"""

from jsparse.layouts._mixing import mix_factor
from jsparse.layouts._random import balanced, barabasi_albert, random, watts_strogatz

__all__ = ["balanced", "barabasi_albert", "mix_factor", "random", "watts_strogatz"]
