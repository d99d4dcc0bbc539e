"""JAX primitives on plain arrays. Importing this package registers their rules."""

from jsparse._primitives import sddmm as sddmm
from jsparse._primitives import spmm as spmm
