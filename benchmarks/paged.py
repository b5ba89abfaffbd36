"""Paged attention: decode, prefill and training, over shuffled pages."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from benchmarks import noise
from benchmarks.case import Case, Script, Table
from jaxkern._common.accuracy import limit


class Shape(NamedTuple):
    batch: int
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    dim: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.q_len}_kv{self.kv_len}_{self.q_heads}_{self.kv_heads}_d{self.dim}"

    @property
    def label(self) -> str:
        return f"{self.batch} × {self.q_len}, kv {self.kv_len}, {self.q_heads}/{self.kv_heads} heads of {self.dim}"

    @property
    def flops(self) -> int:
        """Of the forward pass, counting only the pairs that the causal mask leaves."""
        pairs = self.q_len * self.kv_len - self.q_len * (self.q_len - 1) // 2
        return 4 * self.batch * self.q_heads * self.dim * pairs


DECODE = [Shape(64, 1, 4096, 32, 8, 128), Shape(1, 1, 131072, 32, 8, 128), Shape(64, 1, 4096, 16, 2, 256)]
PREFILL = [Shape(1, 4096, 16384, 32, 8, 128), Shape(1, 4096, 16384, 16, 2, 256), Shape(1, 4096, 16384, 8, 2, 512)]
TRAINING = PREFILL[:2]
# Only the last context is that long; the others have this many keys.
SKEWED = {Shape(64, 1, 131072, 32, 8, 128): 1024}
CHECKED = 64  # The last queries of a prefill; their gradient, and the last keys', depend on no other query.

_DECODE = Table(
    "Paged attention: decode",
    "bfloat16, shuffled pages. The bytes are those of the contexts, q and out. FlashInfer's time is that of the faster "
    "of its FlashAttention-2 and XQA kernels. It plans on the host, untimed; our time includes planning on the GPU.",
)
_PREFILL = Table(
    "Paged attention: prefill",
    "bfloat16, causal, shuffled pages. FLOPs count unmasked pairs only, and the backward as 2.5 forwards.",
)


def _lengths(shape: Shape) -> np.ndarray:
    lengths = np.full(shape.batch, shape.kv_len, np.int32)
    lengths[:-1] = SKEWED.get(shape, shape.kv_len)
    return lengths


def inputs(shape: Shape, page: int) -> tuple:
    lengths = _lengths(shape)
    used = np.arange(shape.kv_len // page) < lengths[:, None] // page
    table = np.full(used.shape, -1, np.int32)
    table[used] = np.random.default_rng(0).permutation(used.sum())
    pool = int(used.sum()), page, shape.kv_heads, shape.dim
    q, k, v = (
        noise.normal(seed, *size, dtype=jnp.bfloat16)
        for seed, size in enumerate([(shape.batch, shape.q_len, shape.q_heads, shape.dim), pool, pool])
    )
    return q, jaxkern.PagedKVCache.from_arrays(k, v), table, lengths


def _with_backward(q: jax.Array, cache: jaxkern.PagedKVCache, table: jax.Array, lengths: jax.Array) -> tuple:
    out, pull_back = jax.vjp(lambda q, cache: jaxkern.paged_attention(q, cache, table, lengths), q, cache)
    return out, *pull_back(q), table


def _dense(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal attention for the last queries of one sequence."""
    (tokens, _, dim), (keys, kv_heads, _) = q.shape, k.shape
    logits = jnp.einsum("thgd,jhd->hgtj", q.reshape(tokens, kv_heads, -1, dim), k) * dim**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(tokens, keys, keys - tokens, dtype=bool), logits, -jnp.inf))
    return jnp.einsum("hgtj,jhd->thgd", weights, v).reshape(q.shape)


def _last_sequence(q: jax.Array, cache: jaxkern.PagedKVCache, table: jax.Array) -> list[jax.Array]:
    return [x.astype(jnp.float32) for x in (q[-1, -CHECKED:], *jaxkern.gather_kv(cache, table[-1]))]


def expected(q: jax.Array, cache: jaxkern.PagedKVCache, table: jax.Array, _: jax.Array) -> jax.Array:
    return _dense(*_last_sequence(q, cache, table))


def _expected_gradients(q: jax.Array, cache: jaxkern.PagedKVCache, table: jax.Array, _: jax.Array) -> list:
    inputs = _last_sequence(q, cache, table)
    out, pull_back = jax.vjp(_dense, *inputs)
    return [x[-CHECKED:] for x in (out, *pull_back(inputs[0]))]


def select(out: jax.Array) -> jax.Array:
    return out[-1, -CHECKED:]


def _select_gradients(results: tuple) -> list:
    return [x[-CHECKED:] for x in (results[0][-1], *_last_sequence(*results[1:]))]


def _case(kind: str, table: Table, shape: Shape, page: int, note: str = "", **fields: Any) -> Case:
    forward: dict[str, Any] = {"run": jaxkern.paged_attention, "expected": expected, "select": select}
    fields = forward | {"limit": limit(jnp.bfloat16)} | fields
    make: Callable[[], tuple] = functools.partial(inputs, shape, page)
    name, label = f"paged/{kind}/{shape}/page{page}", f"{shape.label}{note}, pages of {page}"
    return Case(name, table, label, make, **fields)


def _peers(shape: Shape, page: int) -> dict[str, Script]:
    """They take minutes to compile for each kind of call, so only the first case of each has them."""
    packages = {"FlashInfer": "flashinfer", "cuDNN": "cudnn"} if shape in (DECODE[0], PREFILL[0]) and page == 16 else {}
    script = lambda package: Script(package, "benchmarks.peers.paged_torch", (package, shape, page), str(shape))
    return {name: script(package) for name, package in packages.items()}


def _with_pages(shapes: list[Shape]) -> list[tuple[Shape, int]]:
    return [(shapes[0], 16), *((shape, 64) for shape in shapes)]


def cases() -> Iterator[Case]:
    for shape, page in _with_pages([*DECODE, *SKEWED]):
        moved = 4 * shape.dim * (int(_lengths(shape).sum()) * shape.kv_heads + shape.batch * shape.q_heads)
        note = f" (all contexts but one are {SKEWED[shape]})" if shape in SKEWED else ""
        yield _case("decode", _DECODE, shape, page, note, bytes=moved, peers=_peers(shape, page))
    for shape, page in _with_pages(PREFILL):
        yield _case("prefill", _PREFILL, shape, page, flops=shape.flops, peers=_peers(shape, page))
    backward = {"run": _with_backward, "expected": _expected_gradients, "select": _select_gradients}
    for shape in TRAINING:
        fields = {"flops": shape.flops * 7 // 2, "limit": limit(jnp.bfloat16, gradient=True), **backward}
        yield _case("backward", _PREFILL, shape, 64, ", with backward", **fields)
