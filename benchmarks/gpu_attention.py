"""The GPU table for attention, beside FlexAttention. `python -m benchmarks.gpu` prints it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import jsparse
from benchmarks import harness, report
from benchmarks.harness import Entrant

# FlexAttention's default kernels do not take smaller blocks.
_BLOCK = 128
# Both round the weights to bfloat16, as well as the results.
_TOLERANCE = 2e-2


_WINDOW, _DOCUMENT = 500, 1500


def _in_blocks(query: Any, key: Any) -> Any:
    row, column = query // _BLOCK, key // _BLOCK
    return (key <= query) & ((row - column < 4) | (column % 8 == 7))


def _in_documents(query: Any, key: Any) -> Any:
    return (key <= query) & (query - key < _WINDOW) & (query // _DOCUMENT == key // _DOCUMENT)


# A head's dim, and which keys a query sees.
_WORKLOADS = {
    "attention-64": (64, _in_blocks),
    "attention-128": (128, _in_blocks),
    "documents-128": (128, _in_documents),
}


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().double().cpu().numpy()


class Operands:
    """q, k, v and the output's gradient. Results are checked on the last head of the last item."""

    def __init__(self, batch: int, heads: int, length: int, workload: str, device: str) -> None:
        dim, self.sees = _WORKLOADS[workload]
        torch.manual_seed(0)
        self.length, self.device = length, device
        self.arrays = torch.randn(4, batch, heads, length, dim, device=device, dtype=torch.bfloat16)
        q, k, v, dout = self.arrays[:, -1, -1].double()
        q, k, v = (x.clone().requires_grad_() for x in (q, k, v))
        positions = torch.arange(length, device=device)
        scores = torch.where(
            self.sees(positions[:, None], positions), q @ k.T * dim**-0.5, -torch.inf
        )
        out = scores.softmax(1) @ v
        self.exact = [_to_numpy(x) for x in (out, *torch.autograd.grad(out, (q, k, v), dout))]

    def _expected(self, gradient: bool) -> list[np.ndarray]:
        return self.exact if gradient else self.exact[:1]

    def _jsparse(self, gradient: bool) -> Entrant:
        options: dict[str, Any] = {"is_causal": True}
        if self.sees is _in_blocks:
            block, grid = (_BLOCK, _BLOCK), (self.length // _BLOCK,) * 2
            layout = jsparse.layouts.from_predicate(grid, _in_blocks, block)
            options["pattern"] = jsparse.Pattern.from_mask(layout, block)
        else:
            options["local_window_size"] = _WINDOW - 1
            options["segment_ids"] = np.arange(self.length) // _DOCUMENT
        attend = functools.partial(jsparse.attention, **options)

        @jax.jit
        def step(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> list[jax.Array]:
            out, pull_back = jax.vjp(attend, q, k, v)
            return [out, *pull_back(dout)] if gradient else [out]

        bits = self.arrays.transpose(2, 3).contiguous().view(torch.int16).cpu().numpy()
        return Entrant(
            functools.partial(step, *(jnp.asarray(x.view(jnp.bfloat16)) for x in bits)),
            self._expected(gradient),
            lambda results: [x[-1, :, -1].astype("float32") for x in results],
            _TOLERANCE,
        )

    def _flex(self, gradient: bool) -> Entrant | None:
        on_card = self.device == "cuda"
        attend = torch.compile(flex_attention, dynamic=False) if on_card else flex_attention
        # On the card, both rows then share one compilation.
        qkv = [x.detach().requires_grad_(gradient or on_card) for x in self.arrays[:3]]

        def step() -> list[torch.Tensor]:
            out: Any = attend(*qkv, block_mask=mask)
            results = [out, *torch.autograd.grad(out, qkv, self.arrays[3])] if gradient else [out]
            if on_card:
                torch.cuda.synchronize()
            return results

        try:
            sizes = (None, None, self.length, self.length)
            mask = create_block_mask(
                lambda _, __, q, k: self.sees(q, k), *sizes, self.device, _BLOCK
            )
            step()
        except Exception as error:  # a peer that cannot run must not cost the rest of the table
            harness.missing["FlexAttention"] = f"{type(error).__name__}: {error}"[:200]
            return None
        return Entrant(
            step,
            self._expected(gradient),
            lambda results: [_to_numpy(x[-1, -1]) for x in results],
            _TOLERANCE,
        )

    def race(self, gradient: bool) -> dict[str, float]:
        return harness.race(
            {"jsparse": lambda: self._jsparse(gradient), "torch": lambda: self._flex(gradient)}
        )


def _rows(sizes: tuple[int, int, int], device: str) -> Iterator[list[str]]:
    for name in filter(harness.selected, _WORKLOADS):
        operands = Operands(*sizes, name, device)
        for gradient in (False, True):
            times = operands.race(gradient)
            ours, theirs = times.get("jsparse"), times.get("torch")
            yield [
                name,
                "forward and gradient" if gradient else "forward",
                *map(report.milliseconds, (ours, theirs)),
                report.verdict(report.ratio(theirs, ours), 1 if gradient else None, "x"),
            ]


def table(device: str) -> None:
    """On the CPU it is a rehearsal, with small sizes."""
    batch, heads, length = (8, 16, 8192) if device == "cuda" else (1, 2, 640)
    report.table(
        "Attention",
        f"Bfloat16 milliseconds for {batch} sequences of {length} with {heads} heads, whose dim "
        f"the workload's name gives. Attention is causal, and a block of {_BLOCK} queries sees the "
        f"last 4 blocks and every 8th. In `documents`, a query sees the last {_WINDOW} tokens of "
        f"its document of {_DOCUMENT}. Each library gets its own layout. Each call is waited for.",
        ("Workload", "Pass", "jsparse", "FlexAttention", "Speed-up (target)"),
        _rows((batch, heads, length), device),
    )
