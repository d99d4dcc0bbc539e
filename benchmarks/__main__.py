"""Prints the benchmark tables as Markdown.

python -m benchmarks
python -m benchmarks --tables=csr,csr-step --workloads=pruned-90 --entrants=jsparse
"""

import os

# These would override OpenBLAS's own choice of kernels when NumPy loads it.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

from absl import app, flags, logging

from benchmarks import (
    algebra,
    attention,
    attention_options,
    bags,
    bsr,
    cache,
    complex,
    csr,
    gat,
    growth,
    harness,
    iteration,
    networks,
    ragged,
    report,
    rewiring,
    sweeps,
    tensor_train,
)

_ALL_TABLES = {
    "csr": csr.forward_table,
    "csr-step": csr.step_table,
    "real": csr.real_table,
    "csr-scan": iteration.table,
    "pruned-net": networks.table,
    "pruned-sweep": networks.sweep_table,
    "algebra": algebra.table,
    "gat": gat.table,
    "bsr": bsr.table,
    "complex": complex.table,
    "bags": bags.table,
    "flax-bags": bags.flax_table,
    "cache": cache.table,
    "tensor-train": tensor_train.table,
    "scaling": sweeps.scaling_table,
    "dtypes": sweeps.dtype_table,
    "widths": sweeps.width_table,
    "rewiring": rewiring.table,
    "attention": attention.table,
    "attention-options": attention_options.table,
    "ragged": ragged.table,
    "growth": growth.table,
}
_TABLES = flags.DEFINE_list("tables", list(_ALL_TABLES), "Tables to print.")
flags.register_validator(
    _TABLES, lambda names: set(names) <= set(_ALL_TABLES), f"choose from {', '.join(_ALL_TABLES)}"
)
flags.adopt_module_key_flags(harness)
flags.adopt_module_key_flags(csr)


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}; see --help.")
    print(report.environment(("jax", "scipy", "torch", "mkl", "fbgemm-gpu-cpu")))
    for name in _TABLES.value:
        _ALL_TABLES[name]()
    for name, reason in harness.missing.items():
        print(f"\nMissing peer: {name} ({reason}). Install jsparse's `benchmarks` extra.")
    if unmatched := harness.unmatched_flags():
        raise app.UsageError("\n".join(unmatched))


if __name__ == "__main__":
    app.run(main)
