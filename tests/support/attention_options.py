"""Attention problems that use the options, and their dense results in NumPy's float64."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np

import jsparse

from support.attention import Problem


@dataclasses.dataclass(frozen=True)
class Case(Problem):
    """Whatever no query sees is NaN, and so is a query that sees nothing.

    A mask or a bias is "blocks", "blocks per head", or those of the letters "bhqk" along whose axes
    it varies.
    """

    block: tuple[int, int] | None = None
    value_dim: int | None = None
    window: tuple[int, int] | None = None
    documents: str | None = None  # "packed" or "shuffled"
    offsets: tuple[int, ...] | None = None
    query_lengths: tuple[int, ...] | None = None
    mask: str | None = None
    bias: str | None = None
    alibi: bool = False
    soft_cap: float | None = None
    dropout: float = 0.0

    def rng(self, stream):
        return np.random.default_rng([self.seed, stream])

    @property
    def shape(self):
        return self.batch, self.heads, self.queries, self.keys

    @functools.cached_property
    def patterns(self):
        if not self.block:
            return [None]
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Problem)}
        return Problem(**fields | {"queries": self.queries + max(0, *self.offsets or [0])}).patterns

    @property
    def pattern(self):
        return self.patterns if self.per_head and self.block else self.patterns[0]

    @functools.cached_property
    def positions(self):
        """[batch, queries]."""
        return np.reshape(self.offsets or [0] * self.batch, (-1, 1)) + np.arange(self.queries)

    @functools.cached_property
    def segments(self):
        ids = self.rng(2).integers(-1, 3, (self.batch, self.keys))
        if self.documents == "packed":
            ids = np.cumsum(self.rng(2).random(ids.shape) < 4 / self.keys, axis=1)
        return np.take_along_axis(ids, self.positions.clip(0, self.keys - 1), 1), ids

    def _draw(self, kind, stream):
        """A dense array, or a list of values for the patterns' slots."""
        rng = self.rng(stream)
        if not kind.startswith("blocks"):
            sizes = zip("bhqk", self.shape, strict=True)
            return rng.standard_normal([size if axis in kind else 1 for axis, size in sizes])
        count = self.heads if self.per_head or "head" in kind else 1
        patterns = [self.patterns[head % len(self.patterns)] for head in range(count)]
        return [rng.standard_normal((own.capacity, *self.block)) for own in patterns]

    @functools.cached_property
    def mask_values(self):
        return jax.tree.map(lambda x: x > -0.3, self._draw(self.mask, 3))

    @functools.cached_property
    def slots(self):
        """[layers, batch, heads, queries, keys]: a slot that holds each pair, or -1.

        A block that is stored n times is in n layers.
        """
        if not self.block:
            return np.zeros((1, *self.shape), int)
        layers = []
        for head in range(self.heads):
            pattern = self.patterns[head % len(self.patterns)]
            rows = np.searchsorted(pattern.indptr, np.arange(pattern.indptr[-1]), "right") - 1
            for slot in np.flatnonzero(pattern.indices[: len(rows)] >= 0):
                at = head, rows[slot], pattern.indices[slot]
                if not (free := [layer for layer in layers if layer[at] < 0]):
                    grid = np.array(pattern.shape) // self.block
                    layers += (free := [np.full((self.heads, *grid), -1)])
                free[0][at] = slot
        rows, cols = self.positions // self.block[0], np.arange(self.keys) // self.block[1]
        return np.stack(layers)[:, :, rows[..., None], cols].swapaxes(1, 2)

    def _in_blocks(self, head):
        """The index of each of a head's pairs in the values of a BSR."""
        rows, cols = self.positions % self.block[0], np.arange(self.keys) % self.block[1]
        return self.slots[:, :, head], rows[..., None], cols

    def _per_pair(self, values):
        if not isinstance(values, list):
            return values
        heads = range(self.heads)
        return np.stack([values[h % len(values)][self._in_blocks(h)] for h in heads], 2)

    @functools.cached_property
    def visible(self):
        """Like `slots`."""
        i, j = self.positions[:, None, :, None], np.arange(self.keys)
        visible = self.slots >= 0
        if self.causal:
            visible &= j <= i
        if self.window:
            visible &= (i - self.window[0] <= j) & (j <= i + self.window[1])
        if self.lengths:
            visible &= j < np.reshape(self.lengths, (-1, 1, 1, 1))
        if self.query_lengths:
            visible &= i - i[:, :, :1] < np.reshape(self.query_lengths, (-1, 1, 1, 1))
        if self.documents:
            visible &= self.segments[0][:, None, :, None] == self.segments[1][:, None, None]
        if self.mask:
            visible &= self._per_pair(self.mask_values)
        return visible

    @functools.cached_property
    def kept(self):
        """Which weights dropout keeps: what it leaves of equal weights on one-hot values."""
        q = np.zeros((self.batch, self.queries, self.heads, 1), np.float32)
        v = np.eye(self.keys, dtype=np.float32)[None, :, None].repeat(self.batch, 0)
        options = {"q_offset": self.positions[:, 0], **self._dropout_options()}
        with jsparse.backend("native"):
            return np.asarray(jsparse.attention(q, v[..., :1], v, **options)).swapaxes(1, 2) > 0

    def _dropout_options(self):
        return {"dropout_rate": self.dropout, "dropout_key": jax.random.key(self.seed)}

    @functools.cached_property
    def arrays(self):
        """A dict of what has a gradient, and dout."""
        rng, value_dim = self.rng(1), self.value_dim or self.dim
        sees = self.visible.any((0, 4)).swapaxes(1, 2)[..., None]
        seen = self.visible.any((0, 3)).reshape(self.batch, self.key_heads, -1, self.keys).any(2)
        seen = seen.swapaxes(1, 2)[..., None]

        def normal(live, dim):
            x = rng.standard_normal((*live.shape[:-1], dim))
            return np.where(live, x, np.nan).astype(jnp.dtype(self.dtype))

        inputs = {
            "q": normal(sees, self.dim),
            "k": normal(seen, self.dim),
            "v": normal(seen, value_dim),
        }
        wide = np.float64 if self.dtype == "float64" else np.float32
        if self.bias:
            inputs["bias"] = jax.tree.map(wide, self._draw(self.bias, 4))
        if self.alibi:
            inputs["slopes"] = wide(rng.random(self.heads) * 4 / self.keys)
        return inputs, normal(sees, value_dim)

    def expected(self, *arrays):
        """The output, the log-sum-exp and the gradients. Complex numbers give derivatives."""
        inputs, dout = arrays or jax.tree.map(np.float64, self.arrays)
        group = self.heads // self.key_heads
        q, dout = (np.nan_to_num(x).swapaxes(1, 2) for x in (inputs["q"], dout))
        k, v = (np.nan_to_num(inputs[name]).repeat(group, 2).swapaxes(1, 2) for name in "kv")
        scale = self.dim**-0.5 if self.scale is None else self.scale
        scores, cap = scale * q @ k.mT, self.soft_cap
        through_cap = 1 - np.tanh(scores / cap) ** 2 if cap else 1
        scores = cap * np.tanh(scores / cap) if cap else scores
        distance = np.abs(self.positions[:, None, :, None] - np.arange(self.keys))
        scores = scores - np.reshape(inputs.get("slopes", 0), (-1, 1, 1)) * distance
        scores = np.where(self.visible, scores + self._per_pair(inputs.get("bias", 0)), -1e300)

        peaks = scores.real.max((0, 4), keepdims=True)
        terms = self.visible * np.exp(scores - peaks)
        sees = self.visible.any((0, 4), keepdims=True)
        totals = np.where(sees, terms.sum((0, 4), keepdims=True), 1)
        weights = terms / totals
        log_sum = np.where(sees, peaks + np.log(totals), -np.inf)[0, ..., 0].swapaxes(1, 2)
        gain = self.kept / (1 - self.dropout) if self.dropout else 1
        dweights = gain * (dout @ v.mT)
        dscores = weights * (dweights - (weights * dweights).sum((0, 4), keepdims=True))
        dproducts, weights = scale * through_cap * dscores.sum(0), gain * weights.sum(0)

        def of_key_heads(x):
            return x.reshape(self.batch, -1, group, *x.shape[2:]).sum(2).swapaxes(1, 2)

        gradients = {
            "q": (dproducts @ k).swapaxes(1, 2),
            "k": of_key_heads(dproducts.mT @ q),
            "v": of_key_heads(weights.mT @ dout),
        }
        if self.bias:
            gradients["bias"] = self._sum_like(inputs["bias"], dscores)
        if self.alibi:
            gradients["slopes"] = -(dscores * distance).sum((0, 1, 3, 4))
        return (weights @ v).swapaxes(1, 2), log_sum, gradients

    def _sum_like(self, bias, dscores):
        if not isinstance(bias, list):
            shared = tuple(np.flatnonzero(np.equal(bias.shape, 1)))
            return dscores.sum(0).sum(shared, keepdims=True) * (bias.shape[-1] > 1)
        sums = [np.zeros(own.shape, dscores.dtype) for own in bias]
        for head in range(self.heads):
            np.add.at(sums[head % len(sums)], self._in_blocks(head), dscores[:, :, head])
        return sums

    def _argument(self, values):
        if not isinstance(values, list):
            return values
        patterns = [self.patterns[head % len(self.patterns)] for head in range(len(values))]
        if self.block == (1, 1):
            matrices = [
                jsparse.CSR(x[:, 0, 0], own) for x, own in zip(values, patterns, strict=True)
            ]
        else:
            matrices = list(map(jsparse.BSR, values, patterns))
        return matrices if len(matrices) > 1 else matrices[0]

    @property
    def per_sequence(self):
        """The options that have the batch as their first axis."""
        integers = {
            "key_value_seq_lengths": self.lengths,
            "query_seq_lengths": self.query_lengths,
            "q_offset": self.offsets,
        }
        options = {name: np.int32(x) for name, x in integers.items() if x}
        if self.documents:
            options["segment_ids"] = tuple(map(np.int32, self.segments))
        return options

    def attend(self, inputs, **options):
        defaults = {
            **self.per_sequence,
            **self._dropout_options(),
            "scale": self.scale,
            "is_causal": self.causal,
            "local_window_size": self.window,
            "mask": self._argument(self.mask_values) if self.mask else None,
            "bias": self._argument(inputs.get("bias")),
            "alibi_slopes": inputs.get("slopes"),
            "logits_soft_cap": self.soft_cap,
            "return_residual": True,
        }
        return jsparse.attention(*map(inputs.get, "qkv"), self.pattern, **defaults | options)

    def step(self, inputs, dout, **options):
        attend = functools.partial(self.attend, **options)
        out, pull_back, log_sum = jax.vjp(attend, inputs, has_aux=True)
        return out, log_sum, *pull_back(dout)


def random_case(seed, longest=150):
    """Any mixture of the options, at awkward sizes."""
    rng = random.Random(seed)

    def sometimes(value, chance=0.35):
        return value if rng.random() < chance else None

    def each(low, high):
        return tuple(rng.randint(low, high) for _ in range(batch))

    batch, (heads, key_heads) = rng.randint(1, 2), rng.choice([(1, 1), (2, 2), (2, 1), (4, 2)])
    queries, keys = rng.choice([1, 2, 9, rng.randint(1, longest)]), rng.randint(2, longest)
    block = sometimes(rng.choice([(1, 1), (3, 5), (16, 16), (32, 8), (64, 64), (150, 70)]), 0.5)
    kinds = ["bhqk", "hqk", "bqk", "qk", "bk", "hk", "k", "bq"]
    kinds += ["blocks", "blocks per head"] * 4 * bool(block)
    return Case(
        block,
        queries,
        keys,
        rng.choice([3, 8, 20, 72]),
        rng.choice(["float32", "float32", "float64", "bfloat16", "float16"]),
        heads,
        key_heads,
        batch,
        causal=bool(sometimes(True)),
        lengths=sometimes(each(keys // 2, keys)),
        per_head=bool(block and sometimes(True)),
        seed=seed,
        value_dim=sometimes(rng.choice([1, 16, 40, 136])),
        window=sometimes((rng.randint(1, keys), rng.randint(-1, 9))),
        documents=sometimes(rng.choice(["packed", "shuffled"])),
        offsets=sometimes(each(0 if block else -3, keys), 0.6),
        query_lengths=sometimes(each(queries // 2, queries), 0.2),
        mask=sometimes(rng.choice(kinds)),
        bias=sometimes(rng.choice(kinds)),
        alibi=bool(sometimes(True, 0.25)),
        soft_cap=sometimes(rng.choice([0.7, 50.0]), 0.25),
        dropout=sometimes(0.3, 0.25) or 0.0,
    )


def check(test, case, actual, tolerance):
    """Gradients that cancel to nothing are held to the error of their terms, which are about 1."""
    out, log_sum, gradients = jax.tree.map(np.float64, jax.device_get(actual))
    expected_out, expected_log_sum, expected_gradients = case.expected()
    blind = expected_log_sum == -np.inf
    np.testing.assert_array_equal(log_sum == -np.inf, blind)
    test.assertFalse(out[blind].any() or gradients["q"][blind].any())
    test.assert_close(out, expected_out, tolerance)
    pairs = {"log_sum": (log_sum[~blind], expected_log_sum[~blind])}
    test.assertCountEqual(gradients, expected_gradients)
    for name, expected in expected_gradients.items():
        leaves = map(jax.tree.leaves, (gradients[name], expected))
        pairs |= {f"{name} {i}": pair for i, pair in enumerate(zip(*leaves, strict=True))}
    for name, (got, want) in pairs.items():
        term = case.keys * np.sqrt(case.queries) if name.startswith("slopes") else 1
        bound = tolerance * np.abs(want).max(initial=term * np.sqrt(out.shape[-1]))
        np.testing.assert_allclose(got, want, 0, bound, False, name, strict=True)
