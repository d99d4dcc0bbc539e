"""Gives each argument of each public call every kind of bad value.

Calls come from the modules' `__all__`, so a new name or argument fails here until it has a valid
value below. That value's type decides what is bad.
"""

# The tables are arguments, and read best as keywords.
# ruff: noqa: C408

import contextlib
import functools
import importlib
import inspect
import itertools
import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from absl.testing import parameterized
from flax import nnx
from jax.experimental.sparse import BCOO
from matplotlib.figure import Figure

import jsparse.nnx
from jsparse import CSR, Pattern, SparseProjection, TTEmbedding, cache, optim

from support import api
from support.base import TestCase
from support.stores import RedisServer


def ones(*shape):
    return np.ones(shape, np.float32)


def init_ones(key, shape, dtype):
    return np.ones(shape, dtype)


DENSE, IDS, OFFSETS = np.eye(4, 6, dtype=np.float32), np.arange(4), np.array([0, 1, 4])
A, SCIPY, KEY = CSR.from_dense(DENSE), scipy.sparse.csr_array(DENSE), jax.random.key(0)
CORES, PARAMS = [ones(2, 1, 2, 2), ones(2, 2, 3, 1)], {"table": DENSE}
TRAIN, OPTIMIZER = TTEmbedding(CORES, 4), optim.adagrad(0.1)
STATE, STORE = OPTIMIZER.init(PARAMS), cache.ArrayStore(ones(4, 6))
LAYER = jsparse.nnx.SparseLinear(
    A.pattern.dynamic(), kernel_init=lambda *_, dtype: ones(4), rngs=nnx.Rngs(0)
)

# fmt: off
# Valid values, by the argument's name. Any other argument has its default.
VALID = dict(
    A=A, pattern=A.pattern, shape=(4, 6), block_shape=(1, 1), values=ones(4), matrix=DENSE,
    rows=IDS, cols=IDS, gates=ones(4), source=IDS, x=ones(3, 4), dy=ones(3, 6), k=1, key=KEY,
    table=DENSE, ids=IDS, offsets=OFFSETS, weights=ones(4), num_rows=4, capacity=4, size=4,
    ranks=[2], row_factors=[2, 2], dim_factors=[2, 3], variance=1.0, cores=CORES, seed=0, links=1,
    stride=2, density=0.5, sparsity=0.5, scale=1.0, dtype=jnp.float32, precision="highest",
    learning_rate=0.1, counter_halflife=1.0, params=PARAMS, grads=PARAMS, state=STATE,
    deltas=ones(4, 6), pull_ids=IDS, push_ids=IDS, rngs=nnx.Rngs(0), num_embeddings=4, features=6,
    model=LAYER, path="model.npz", function=jnp.sin, keep=np.ones(4, bool),
)
REDUCTIONS = "sum", "mean", "max", "min"
PROJECTED = dict(x=ones(3, 4), y=ones(3, 2))
OWN = {
    "BSR": dict(values=ones(4, 1, 1)),
    "BSR.from_coo": dict(block_rows=IDS, block_cols=IDS, blocks=ones(4, 1, 1)),
    "BSR.from_scipy": dict(matrix=SCIPY),
    "BSR.with_values": dict(values=ones(4, 1, 1)),
    **{f"{kind}.{name}": dict(axis=0) for kind in ("BSR", "CSR") for name in REDUCTIONS},
    "add": dict(B=A),
    "aggregate": dict(messages=ones(4, 2)),
    "block_diag": dict(matrices=[A, A]),
    "diags": dict(diagonals=ones(1, 4), offsets=np.array([0])),
    "eye": dict(n=2, m=3),
    "kron": dict(B=A),
    "spgemm": dict(B=A.T, pattern=None),
    "take": dict(indices=IDS),
    "CSR.from_scipy": dict(matrix=SCIPY),
    "CSR.from_jax_sparse": dict(matrix=BCOO((ones(1), np.int32([[0, 0]])), shape=(4, 6))),
    "Pattern.from_csr": dict(indptr=np.arange(5), indices=IDS),
    "Pattern.from_mask": dict(mask=DENSE != 0),
    "RowSparse": dict(values=ones(2, 6)),
    "SparseProjection": dict(indices=IDS),
    "SparseProjection.from_count": dict(count=2),
    "SparseProjection.scatter": PROJECTED,
    "SparseProjection.scatter_add": PROJECTED,
    "SparseProjection.scatter_mul": PROJECTED,
    "TTEmbedding.create": dict(dim=6),
    "TTEmbedding.from_fbtt": dict(cores=[ones(1, 2, 4), ones(1, 2, 6)]),
    "TTEmbedding.with_cache": dict(counters=4),
    "attention": dict(
        q=ones(1, 4, 1, 2), k=ones(1, 4, 1, 2), v=ones(1, 4, 1, 2), segment_ids=IDS,
        key_value_seq_lengths=np.array([3]), query_seq_lengths=np.array([3]), local_window_size=2,
        mask=IDS > 0, bias=ones(4, 4), alibi_slopes=ones(1), logits_soft_cap=9.0, dropout_rate=0.1,
        dropout_key=KEY,
    ),
    "backend": dict(name="portable"),
    "concatenate": dict(matrices=[A, A]),
    "l2_normalize": dict(gain=ones(6)),
    "merge": dict(params={"A": ones(4)}, patterns={"A": A.pattern.dynamic()}),
    "outer_sum": dict(a=ones(4), b=ones(6)),
    "partition_rows": dict(num_parts=2),
    "ragged_dot": dict(
        lhs=DENSE, rhs=ones(2, 6, 3), group_sizes=np.array([1, 2]), group_offset=0,
        preferred_element_type=jnp.float32, out_sharding=None,
    ),
    "sddmm": dict(a=ones(4, 2), b=ones(2, 6)),
    "softmax": dict(mask=np.ones(4, bool)),
    "sort_edges": dict(data=ones(4)),
    "split_matrix": dict(indices_or_sections=2),
    "spmm": dict(x=ones(6)),
    "spy": dict(ax=Figure().subplots()),
    "values_at": dict(dense=DENSE),
    "adagrad_update": dict(
        param=DENSE, accumulator=DENSE, grad=DENSE, row_wise=False, count=ones(4)
    ),
    "clip_by_global_norm": dict(max_norm=1.0),
    "sgd": dict(momentum=0.9),
    "dense_gradient": dict(pool="sum"),
    "gates_by_threshold": dict(threshold=0.5),
    "group_lasso": dict(rate=0.1),
    "prune_and_grow": dict(scores=DENSE),
    "remap": dict(slots=ones(4), fill=ones(4)),
    "remap_state": dict(sources={"table": IDS}, fill=STATE),
    "from_predicate": dict(predicate=np.less, within=DENSE != 0),
    "global_tokens": dict(blocks=1),
    "mix_factor": dict(masks=[DENSE]),
    "sliding_window": dict(window=1),
    "watts_strogatz": dict(probability=0.5),
    "ArrayStore": dict(array=DENSE),
    "EmbeddingCache": dict(store=STORE, device=jax.devices()[0]),
    "RedisStore": dict(name="table"),
    "RedisStore.create": dict(name="table", shape=None, exist_ok=True),
    "EmbeddingBag": dict(embedding_init=init_ones, embedding_metadata={}),
    "SparseLinear": dict(kernel_metadata={}, bias_metadata={}),
    "SparseLinear.__call__": dict(inputs=ones(3, 4), out_sharding=None),
    "SparseLinear.from_matrix": dict(W=A, bias=ones(6)),
    "prune": dict(model=nnx.clone(LAYER), scores={(): ones(4, 6)}, optimizer=None),
    "finalize": dict(model=nnx.clone(LAYER), optimizer=None),
    "value_and_grad": dict(f=np.sum),
    "SparseLinear.from_linear": dict(
        linear=nnx.Linear(4, 6, kernel_init=init_ones, rngs=nnx.Rngs(0))
    ),
    "rewire": dict(model=LAYER, optimizer=None, layer=LAYER, matrix=A),
}
# What looks bad for its type, but is right for this argument.
PYTREE = "none text object key sparse number array pattern"
ALLOWED = {
    "global_norm grads": PYTREE, "clip_by_global_norm grads": PYTREE,
    "init params": PYTREE, "step params": "text object key number pattern",
    "scale": "negative", "ranks": "number", "fill": "scalar",
    "read ids": "scalar axes", "lookup ids": "scalar axes", "pull_ids": "scalar axes",
    "create name": "text", "ArrayStore array": "text", "adagrad_update count": "scalar",
    "embedding_bag table": "sparse", "softmax mask": "scalar", "spy A": "pattern",
    "from_mask mask": "scipy", "within": "scipy",
    "prune filter": "none text sparse", "path": "text", "hash_ids ids": "scalar axes negative huge",
    "diags offsets": "negative huge scalar", "diagonal k": "negative", "eye k": "negative",
    "attention mask": "scalar", "attention bias": "scalar sparse", "alibi_slopes": "scalar",
    "segment_ids": "negative bool",
    "tril k": "negative", "triu k": "negative",
    "patterns": "none", "sources": "none", "data": "none holes",
}
# Records, the hooks that Flax, JAX or a cache calls, and what takes any pytree.
UNCHECKED = {
    "AdagradState", "AdagradUpdate", "AdamState", "SGDState", "CacheStats", "Optimizer",
    "products_saveable", "split", "pull", "push", "migrate",
}
# The class shares its name with the one in jsparse.optim, and has tests of its own.
TESTED_APART = {"Optimizer.update"}
# The other valid calls are only traced, which compiles nothing.
EAGER = {"SparseLinear.from_linear", "rewire", "prune", "finalize", "save", "restore"}
# To these, a list is not an array.
AS_IS = {"ArrayStore", "RedisStore.create", "sort_edges"}
# fmt: on

ANYWHERE = dict(none=None, text="text", object=object(), key=KEY, sparse=A, scipy=SCIPY)


def bad_values(valid):
    own = {}
    if isinstance(valid, bool):
        own = dict(number=2, array=np.ones(2, bool))
    elif isinstance(valid, int):
        own = dict(bool=True, float=2.0, nan=np.nan, negative=-7, array=np.ones((2, 2), int))
    elif isinstance(valid, float):
        own = dict(bool=True, nan=np.nan, inf=np.inf, complex=1j, list=[0.5, 0.5], negative=-7.0)
    elif isinstance(valid, str):
        own = dict(number=7, list=[valid], array=np.array([valid, valid]))
    elif type(valid) is tuple:
        own = dict(number=4, triple=(*valid, 1), float=(4.0, 6), bool=(True, True), minus=(-4, 6))
    elif isinstance(valid, np.ndarray):
        own = dict(ragged=[[1], [1, 2]], scalar=valid.flat[0], axes=np.ones((7,) * 5, valid.dtype))
        own |= dict(strings=valid.astype(str), masked=np.ma.array(valid), holes=[None] * 4)
        if valid.dtype.kind == "i":
            own |= dict(float=valid + 0.5, bool=valid > 0, negative=valid - 7, huge=valid + 2**32)
    else:
        own = dict(number=7, array=ones(7), pattern=A.pattern)
    return {kind: bad for kind, bad in (ANYWHERE | own).items() if not _is_like(bad, valid)}


def respell(arguments):
    """What is as good: NumPy's scalars for Python's, and lists for arrays and pairs."""
    return {
        name: np.array(own)[()] if np.isscalar(own) else np.array(own).tolist()
        for name, own in arguments.items()
        if type(own) in (bool, int, float, tuple, np.ndarray)
    }


def _is_like(bad, valid):
    return any(bad is own and isinstance(valid, type(own)) for own in (KEY, A, SCIPY, A.pattern))


def public_calls():
    """Every public function, constructor and method that takes an argument, by its name."""
    found = {f"Optimizer.{name}": None for name in OPTIMIZER._fields}
    for suffix in api.MODULES:
        module = importlib.import_module(f"jsparse{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            if value is jsparse.SparseMatrix:  # its methods are called on CSR and BSR
                continue
            if not inspect.isclass(value):
                found |= {name: value} if callable(value) else {}
                continue
            if getattr(value.__init__, "__module__", "").startswith("jsparse"):
                found[name] = value
            for member, raw in api.members(value):
                if isinstance(raw, classmethod | staticmethod):
                    found[f"{name}.{member}"] = getattr(value, member)
                elif inspect.isfunction(raw) and len(inspect.signature(raw).parameters) > 1:
                    found[f"{name}.{member}"] = None
    names = [name for name in found if name.split(".")[-1] not in UNCHECKED]
    return {name: found[name] for name in names if name not in TESTED_APART}


CALLS = public_calls()


def valid_call(name, client=None):
    """The function, with a method bound to a valid instance, and all of its arguments."""
    if (function := CALLS[name]) is None:
        kind, member = name.split(".")
        made = dict(Pattern=A.pattern, Optimizer=OPTIMIZER, Store=STORE, SparseLinear=LAYER)
        made |= dict(SparseProjection=SparseProjection(4, [0, 2]))
        if kind not in made:
            constructor, arguments = valid_call(kind, client)
            made[kind] = constructor(**arguments)
        instance = TRAIN.with_cache(2) if member in ("count", "refresh") else made[kind]
        function = getattr(instance, member)
    given, arguments = VALID | dict(client=client) | OWN.get(name, {}), {}
    for argument, parameter in parameters(function).items():
        if argument not in given and parameter.default in (None, parameter.empty):
            raise LookupError(f"{name} needs a valid {argument}, in VALID or OWN.")
        arguments[argument] = given.get(argument, parameter.default)
    return function, arguments


def parameters(function):
    if inspect.isclass(function):  # Flax's metaclass hides the signature
        return dict(list(inspect.signature(function.__init__).parameters.items())[1:])
    declared = inspect.signature(function).parameters
    return {name: own for name, own in declared.items() if own.kind != own.VAR_KEYWORD}


def mistakes(name, function, arguments):
    """For each, a label and the arguments that it changes."""
    declared, op = parameters(function), name.split(".")[-1].removesuffix("_async")
    for argument, valid in arguments.items():
        allowed = f"{ALLOWED.get(argument, '')} {ALLOWED.get(f'{op} {argument}', '')}".split()
        allowed += ["none"] * (valid is None or declared[argument].default is None)
        for kind, bad in bad_values(valid).items():
            if kind not in allowed:
                yield f"{argument}={kind}", {argument: bad}
    required = [key for key, own in declared.items() if own.default is own.empty]
    for first, second in itertools.combinations(required, 2):
        if type(arguments[first]) is not type(arguments[second]):
            yield f"{first}<->{second}", {first: arguments[second], second: arguments[first]}


def op_in_messages(name):
    kind, _, member = name.rpartition(".")
    if member == "__call__":
        return "embedding_bag" if kind.endswith("Bag") else kind
    if member == "with_values":
        return kind
    if member == "TTEmbeddingBag":
        return "(TTEmbeddingBag|create)"
    return "adagrad" if kind == "Optimizer" else member.removesuffix("_async")


class BadInputTest(TestCase):
    @parameterized.named_parameters((name, name) for name in CALLS)
    def test_refused_by_name(self, name):
        client = None
        if name.startswith("RedisStore"):
            client = self.enterContext(RedisServer()).client
            cache.RedisStore.create(client, "table", DENSE)
        if name in ("save", "restore"):
            self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))
            jsparse.nnx.save(LAYER, VALID["path"])
        function, arguments = valid_call(name, client)

        def run(**changed):
            fresh = dict(rngs=nnx.Rngs(0)) if "rngs" in arguments else {}  # made in this trace
            function(**arguments | fresh | changed)

        respelled = {} if name in AS_IS else respell(arguments)
        for spelling in ({}, respelled):
            call = functools.partial(run, **spelling)
            call() if name in EAGER else jax.eval_shape(call)
        faults = []
        for label, changed in mistakes(name, function, arguments):
            try:
                run(**changed)
                faults.append(f"{label} was accepted")
            except Exception as error:
                is_named = re.match(rf"(\w+\.)?{op_in_messages(name)}:", str(error))
                if type(error) not in (TypeError, ValueError) or not is_named:
                    faults.append(f"{label} gave {error!r:.130}")
        self.assertFalse(faults, "\n".join(["", *faults]))

    @parameterized.parameters(np.nan, -np.inf)
    def test_an_additive_mask_is_not_read_as_its_opposite(self, closed):
        mask = np.array([[0, closed]])
        self.assertRaisesRegex(ValueError, "from_mask: .* NaN or infinity", Pattern.from_mask, mask)
        self.assertRaisesRegex(ValueError, "NaN or infinity", jsparse.layouts.mix_factor, [mask])

    def test_complex_numbers_are_not_cut_to_their_real_parts(self):
        for name, argument in (("remap", "fill"), ("adagrad_update", "count")):
            function, arguments = valid_call(name)
            with self.assertRaisesRegex((TypeError, ValueError), f"{name}: {argument} .* real"):
                function(**arguments | {argument: 1j})

    def test_a_row_sparse_gradient_needs_a_table(self):
        with self.assertRaisesRegex(TypeError, "global_norm: params must have an array"):
            optim.global_norm(jsparse.RowSparse(IDS, DENSE), 1.0)
