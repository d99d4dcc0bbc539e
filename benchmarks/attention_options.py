"""Attention with masks inside its blocks, and decoding against a cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from benchmarks import harness, report

_LENGTH, _HEADS, _DIM, _BLOCK, _WINDOW, _DOCUMENT = 2048, 8, 64, 64, 256, 400
_MASKED_TARGET, _DECODING_TARGET = 0.85, 20
_SOFT_CAP, _DROPOUT = 30.0, 0.1
_CACHE = 32768
# The key heads, and the keys that the token sees.
_DECODING = {
    "decode-window": (_HEADS, _WINDOW),
    "decode-all": (_HEADS, _CACHE),
    "decode-grouped": (2, _CACHE),
}


def _exact(arrays: Any, visible: np.ndarray, bias: Any = 0, cap: float = 0, gain: Any = 1) -> Any:
    """The output and the gradients of q, k and v in float64, for one sequence."""
    q, k, v, dout = (np.float64(x[0]).swapaxes(0, 1) for x in arrays)
    scores = q @ k.mT / np.sqrt(_DIM)
    squashed = np.tanh(scores / cap) if cap else 0
    weights = np.exp((cap * squashed if cap else scores) + bias) * visible
    weights /= weights.sum(2, keepdims=True)
    dweights = gain * (dout @ v.mT)
    dscores = weights * (dweights - (weights * dweights).sum(2, keepdims=True))
    dscores *= (1 - squashed**2) / np.sqrt(_DIM)
    results = (gain * weights) @ v, dscores @ k, dscores.mT @ q, (gain * weights).mT @ dout
    return tuple(x.swapaxes(0, 1)[None] for x in results)


def _step(
    attend: Callable[..., Any], arrays: Any, options: Any, expected: Any, scratch: list[int]
) -> harness.Entrant:
    """`options` are traced. Adds XLA's temporary bytes to `scratch`."""

    def step(q: Any, k: Any, v: Any, dout: Any, options: Any) -> Any:
        out, pull_back = jax.vjp(functools.partial(attend, **options), q, k, v)
        return out, *pull_back(dout)

    inputs = jax.device_put((*arrays, options))
    program = jax.jit(step).lower(*inputs).compile()
    scratch.append(program.memory_analysis().temp_size_in_bytes)
    return harness.Entrant(functools.partial(program, *inputs), expected())


def _dropout_gain(key: jax.Array) -> np.ndarray:
    """What dropout leaves of equal weights on one-hot values."""
    q, v = jnp.zeros((1, _LENGTH, _HEADS, 1)), jnp.eye(_LENGTH)[None, :, None]
    left = jsparse.attention(q, v[..., :1], v, dropout_rate=_DROPOUT, dropout_key=key)
    return (np.asarray(left[0]).swapaxes(0, 1) > 0) / (1 - _DROPOUT)


def _masked_rows() -> Any:
    rng = np.random.default_rng(0)
    arrays = list(rng.standard_normal((4, 1, _LENGTH, _HEADS, _DIM), np.float32))
    ids = np.cumsum(rng.random((1, _LENGTH)) < 1 / _DOCUMENT, axis=1, dtype=np.int32)
    distance = np.subtract.outer(*[np.arange(_LENGTH)] * 2)
    visible = (distance >= 0) & (distance < _WINDOW) & (ids == ids.T)
    blocks = visible.reshape(-1, _BLOCK, _LENGTH // _BLOCK, _BLOCK).any((1, 3))
    pattern = jsparse.Pattern.from_mask(blocks, (_BLOCK, _BLOCK))
    whole_blocks = np.kron(blocks, np.ones((_BLOCK, _BLOCK), bool))
    bias = rng.standard_normal((_HEADS, _LENGTH, _LENGTH), np.float32)
    slopes, key = np.float32(0.5 ** np.arange(1, _HEADS + 1)), jax.random.key(0)
    exact = functools.partial(_exact, arrays, visible)

    windowed = {"is_causal": True, "local_window_size": _WINDOW - 1}
    packed = {"segment_ids": ids}
    # The static options, the traced ones, and the result.
    workloads = {
        "documents": (windowed, packed, exact),
        "dense-mask": ({}, {"mask": visible}, exact),
        "documents-bias": (windowed, packed | {"bias": bias}, lambda: exact(bias)),
        "documents-alibi": (
            windowed,
            packed | {"alibi_slopes": slopes},
            lambda: exact(-slopes[:, None, None] * np.abs(distance)),
        ),
        "documents-soft-cap": (
            windowed | {"logits_soft_cap": _SOFT_CAP},
            packed,
            lambda: exact(cap=_SOFT_CAP),
        ),
        "documents-dropout": (
            windowed | {"dropout_rate": _DROPOUT},
            packed | {"dropout_key": key},
            lambda: exact(gain=_dropout_gain(key)),
        ),
    }
    unmasked = functools.cache(functools.partial(_exact, arrays, whole_blocks))
    for name, (static, traced, expected) in workloads.items():
        if not harness.selected(name):
            continue
        scratch: list[int] = []
        contenders = {
            "jsparse": (functools.partial(jsparse.attention, **static), traced, expected),
            "jsparse/unmasked": (
                functools.partial(jsparse.attention, pattern=pattern),
                {},
                unmasked,
            ),
        }
        if name == "documents":
            contenders["dense"] = jax.nn.dot_product_attention, {"mask": visible}, exact
        times = harness.race(
            {
                entrant: functools.partial(_step, attend, arrays, *rest, scratch)
                for entrant, (attend, *rest) in contenders.items()
            }
        )
        speed = report.ratio(times.get("jsparse/unmasked"), times.get("jsparse"))
        yield [
            name,
            *(report.cell(times, entrant) for entrant in ("jsparse", "jsparse/unmasked", "dense")),
            report.verdict(speed, _MASKED_TARGET if name == "documents" else None, "x"),
            " / ".join(report.number(size / 1e3) for size in scratch[:2]),
        ]


def _decoding_row(name: str, key_heads: int, seen: int) -> list[str]:
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 1, _HEADS, _DIM), np.float32)
    k, v = rng.standard_normal((2, 1, _CACHE, key_heads, _DIM), np.float32)
    recent = [x[:, -seen:].repeat(_HEADS // key_heads, 2) for x in (k, v)]
    expected = _exact([q, *recent, q], np.True_)[0]
    inputs = jax.device_put((q, k, v, np.int32(_CACHE - 1)))

    def ours(q: Any, k: Any, v: Any, position: Any) -> Any:
        options: Any = {"q_offset": position, "local_window_size": seen - 1}
        return jsparse.attention(q, k, v, is_causal=True, **options)

    def whole_cache(q: Any, k: Any, v: Any, position: Any) -> Any:
        distance = position - jnp.arange(_CACHE)
        return jax.nn.dot_product_attention(q, k, v, mask=(distance >= 0) & (distance < seen))

    def entrant(function: Any) -> harness.Entrant:
        return harness.Entrant(functools.partial(jax.jit(function), *inputs), expected)

    times = harness.race(
        {
            "jsparse": lambda: entrant(ours),
            "dense": lambda: entrant(whole_cache),
            "torch": harness.UsesMkl(_torch_decoding, q, k[:, -seen:], v[:, -seen:], expected),
        }
    )
    ours_seconds, target = times.get("jsparse"), _DECODING_TARGET if seen < _CACHE else None
    return [
        name,
        str(key_heads),
        str(seen),
        *(report.cell(times, entrant) for entrant in ("jsparse", "dense", "torch")),
        report.verdict(report.ratio(times.get("dense"), ours_seconds), target, "x"),
    ]


def _torch_decoding(q: Any, k: Any, v: Any, expected: Any) -> harness.Entrant:
    """It is given just the keys that are seen, with their heads first."""
    import torch

    qkv = [torch.tensor(x).transpose(1, 2).contiguous() for x in (q, k, v)]
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    return harness.Entrant(lambda: attend(*qkv), expected, lambda x: x.transpose(1, 2).numpy())


def table() -> None:
    report.table(
        "Attention with masks inside blocks",
        f"The time of attention and its gradient in milliseconds, for {_LENGTH} tokens and "
        f"{_HEADS} heads of size {_DIM}. Each token sees the last {_WINDOW} tokens of its "
        f"document, and documents have {_DOCUMENT} tokens on average. Unmasked is attention on "
        f"the {_BLOCK} x {_BLOCK} blocks that hold any such pair, with no option.",
        [
            "Workload",
            "jsparse",
            "Unmasked",
            "`jax.nn`",
            "Speed over unmasked",
            "Scratch of both, kB",
        ],
        _masked_rows(),
    )
    report.table(
        "Decoding",
        f"The time in milliseconds to attend from one token to a cache of {_CACHE}, with {_HEADS} "
        f"heads of size {_DIM}. `jax.nn` masks the whole cache, and torch is given only the keys "
        f"that are seen. {report.UNCHECKED_NOTE}",
        [
            "Workload",
            "Key heads",
            "Keys seen",
            "jsparse",
            "`jax.nn`",
            "torch",
            "Speed-up over `jax.nn`",
        ],
        (
            _decoding_row(name, *sizes)
            for name, sizes in _DECODING.items()
            if harness.selected(name)
        ),
    )
