"""Shapes that no kernel was tuned on, to show whether the heuristics carry over."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxkern
from benchmarks import delta_rule, moba, paged
from benchmarks.case import Case, Table
from benchmarks.paged import Shape
from jaxkern._common.accuracy import limit

DELTA_SHAPES = {  # B, T, Hk, Hv, K, V
    (1, 16384, 16, 48, 128, 128): ("forward",),
    (4, 3000, 16, 32, 128, 128): ("forward", "backward"),
    (8, 4096, 16, 32, 64, 64): ("forward", "backward"),
    (4, 4096, 6, 6, 256, 512): ("forward", "backward"),  # FLA's default layer.
}
LENGTHS = [12000, 1, 7001, 300, 64, 5000, 2222, 17, 4100, 2063]
PAGED_SHAPES = [Shape(7, 1, 3008, 28, 4, 128), Shape(3, 3000, 3008, 32, 8, 64)]
_SWEPT = [  # Group, head size, length. At the kernels' own head sizes, any two of the three meet in every combination.
    *((group, 64 << n, (1024, 4096, 32768)[(group + n) % 3]) for n in range(3) for group in range(1, 9)),
    *((4, dim, 4096) for dim in (32, 80, 96, 192)),
]
ATTENTION_SWEEP = [Shape(32768 // tokens, tokens, tokens, 2 * group, 2, dim) for group, dim, tokens in _SWEPT]

_DELTA = Table(
    "Gated delta rule: other shapes",
    "As above, with mixed gates. The bytes are those of the arguments, the results and their gradients. "
    f"The ragged batch is {sum(LENGTHS):,} tokens in {len(LENGTHS)} sequences of {min(LENGTHS)} to {max(LENGTHS):,}.",
)
_PAGED = Table("Paged attention: other shapes", "As above, with pages of 16.")
_ATTENTION = Table(
    "Dense attention: other shapes",
    "As above, over group sizes, head sizes and lengths.",
)


def _delta_bytes(sequences: int, tokens: int, key_heads: int, heads: int, k: int, v: int) -> int:
    return tokens * (4 * (key_heads * k + heads * v) + 8 * heads) + 8 * sequences * heads * k * v


def _ragged_inputs() -> tuple[Array, ...]:
    *tokens, state = delta_rule.inputs(1, sum(LENGTHS), 16, 32)
    slots = jnp.arange(len(LENGTHS))
    pool = jax.vmap(lambda slot: jnp.roll(state[0], slot, 0))(slots)
    return *(x[0] for x in tokens), pool, jnp.asarray(np.cumsum([0, *LENGTHS])), slots


def _ragged_exact(*args: Array) -> tuple[Array, Array]:
    floats = (x.astype(jnp.float32) for x in args[:6])
    return delta_rule.ragged_gated_delta_rule(*floats, *args[6:], implementation="xla")


def cases() -> Iterator[Case]:
    for (batch, tokens, key_heads, heads, k, v), modes in DELTA_SHAPES.items():
        size, label = (k, k) if k == v else (f"{k}x{v}", f"{k} × {v}")
        for mode in modes:
            backward = mode == "backward"
            yield Case(
                f"other/delta/{batch}x{tokens}_{key_heads}_{heads}_d{size}/{mode}",
                _DELTA,
                f"{batch} × {tokens}, {key_heads}/{heads} heads of {label}{', with backward' * backward}",
                **delta_rule.calls(mode, batch, tokens, key_heads, heads, "mixed", (k, v)),
                bytes=_delta_bytes(batch, batch * tokens, key_heads, heads, k, v) * (1 + backward),
                calls=1 if backward else 2,
            )
    yield Case(
        "other/delta/ragged",
        _DELTA,
        "ragged, 16/32 heads of 128",
        _ragged_inputs,
        delta_rule.ragged_gated_delta_rule,
        _ragged_exact,
        limit(jnp.bfloat16),
        donate={5: 1},
        bytes=_delta_bytes(len(LENGTHS), sum(LENGTHS), 16, 32, 128, 128),
    )
    for sizes in PAGED_SHAPES:
        moved = 4 * sizes.dim * sizes.batch * (sizes.kv_len * sizes.kv_heads + sizes.q_heads)
        yield Case(
            f"other/paged/{sizes}",
            _PAGED,
            sizes.label,
            functools.partial(paged.inputs, sizes, 16),
            jaxkern.paged_attention,
            paged.expected,
            limit(jnp.bfloat16),
            select=paged.select,
            bytes=moved if sizes.q_len == 1 else None,
            flops=None if sizes.q_len == 1 else sizes.flops,
        )
    for sizes, which in itertools.product(ATTENTION_SWEEP, moba.PASSES):
        case = moba.dense(sizes, which)
        yield dataclasses.replace(case, name=f"other/{case.name}", table=_ATTENTION)
