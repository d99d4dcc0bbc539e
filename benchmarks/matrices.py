"""The benchmarks' matrices: seeded synthetic ones, and real ones from files."""

from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse


def _with_random_values(pattern: scipy.sparse.sparray, block: int = 1) -> scipy.sparse.sparray:
    """A float32 CSR on `pattern`; or a BSR, with a block for each of its entries."""
    pattern = scipy.sparse.csr_array(pattern)
    pattern.sum_duplicates()
    index = pattern.indices.astype(np.int32), pattern.indptr.astype(np.int32)
    values = np.random.default_rng(1).standard_normal((pattern.nnz, block, block), np.float32)
    if block == 1:
        return scipy.sparse.csr_array((values.ravel(), *index), shape=pattern.shape)
    rows, cols = pattern.shape
    return scipy.sparse.bsr_array((values, *index), shape=(rows * block, cols * block))


def uniform(rows: int, cols: int, density: float, block: int = 1) -> scipy.sparse.sparray:
    draws = np.random.default_rng(0).random((rows // block, cols // block), np.float32)
    return _with_random_values(draws < density, block)


def power_law_graph(nodes: int, entries: int) -> scipy.sparse.csr_array:
    """Symmetric. One end of an edge is uniform, and the other has weight rank ** -0.75."""
    rng = np.random.default_rng(0)
    weights = rng.permutation(np.arange(1, nodes + 1) ** -0.75)
    hubs = rng.choice(nodes, entries // 2, p=weights / weights.sum())
    others = rng.integers(nodes, size=entries // 2)
    edges = scipy.sparse.coo_array((np.ones(len(hubs)), (hubs, others)), shape=(nodes, nodes))
    return _with_random_values(edges + edges.T)


def stencil(side: int) -> scipy.sparse.csr_array:
    """The 27-point stencil on a cube."""
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    return _with_random_values(scipy.sparse.kron(scipy.sparse.kron(line, line, "csr"), line, "csr"))


def small_world(blocks: int, block: int, links: int) -> scipy.sparse.bsr_array:
    """A Barabasi-Albert graph, plus the diagonal and a dense corner over its first nodes."""
    import networkx

    mask = networkx.to_numpy_array(networkx.barabasi_albert_graph(blocks, links, seed=0)) != 0
    mask[:links, :links] = True
    return _with_random_values(mask | np.eye(blocks, dtype=bool), block)


def read(path: Path) -> scipy.sparse.csr_array:
    """The pattern of a Matrix Market (.mtx) or DLMC (.smtx) file, with random values."""
    if path.suffix == ".mtx":
        return _with_random_values(scipy.io.mmread(path, spmatrix=False))
    sizes, indptr, indices = path.read_text().splitlines()[:3]
    rows, cols, entries = map(int, sizes.split(","))
    index = (np.array(line.split(), np.int32) for line in (indices, indptr))
    return _with_random_values(scipy.sparse.csr_array((np.ones(entries), *index), (rows, cols)))
