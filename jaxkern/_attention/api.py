"""`attention`, and what MoBA's functions share with it: checks, layouts and the dense forms."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._attention import pairs, xla
from jaxkern._attention.dense import launch
from jaxkern._attention.spans import Spans
from jaxkern._common import checks, dispatch, promotion, transforms, triton_support
from jaxkern._common.layout import Layout
from jaxkern._flash.backward import Queries
from jaxkern._flash.scale import fold_scale

ATTENTION_RESIDUALS = "attention_residuals"

TOKENS = "B . h ."
_RESULTS = TOKENS, "B . h"
INPUTS = {"q": TOKENS, "k": TOKENS, "v": TOKENS, "segment_ids": "B .", "kv_lens": "B", "blocks": TOKENS}
_LAYOUT = Layout(INPUTS, outputs=_RESULTS, residuals=_RESULTS, differentiable=("q", "k", "v"))


class Inputs(NamedTuple):
    """The arrays of one call."""

    q: jax.Array
    k: jax.Array
    v: Any  # None for routing.
    segment_ids: jax.Array | None
    kv_lens: jax.Array | None
    blocks: Any = None  # MoBA's selection.

    @staticmethod
    def checked(shapes: checks.Shapes, q: Any, k: Any, segment_ids: Any, kv_lens: Any) -> "Inputs":
        """All but `v` and `blocks`."""
        q, k = shapes.floats("q", q, "*B Tq Hq D"), shapes.floats("k", k, "*B T Hkv D")
        if not shapes["Hkv"] or shapes["Hq"] % shapes["Hkv"]:
            raise ValueError(f"q has {shapes['Hq']} heads; it should have a multiple of k's {shapes['Hkv']}")
        if shapes["Tq"] > shapes["T"]:
            raise ValueError(f"q has {shapes['Tq']} tokens; it should have no more than k's {shapes['T']}")
        if not shapes["D"]:
            raise ValueError(f"q has shape {q.shape}; its head size should be at least 1")
        ids = None if segment_ids is None else shapes.segment_ids("segment_ids", segment_ids, "*B T")
        return Inputs(q, k, None, ids, None if kv_lens is None else shapes.indices("kv_lens", kv_lens, "*B"))

    def spans(self) -> Spans:
        return Spans.of(self.q, self.k, self.segment_ids, self.kv_lens)


@promotion.standard
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | jax.Array | None = None,
    segment_ids: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    return_lse: bool = False,
    implementation: dispatch.Implementation | None = None,
) -> Any:
    """Dense softmax attention. Differentiable in `q`, `k`, `v` and `bias`.

    The queries are the last `Tq` of the `T` tokens. The one at position `p` sees key `j` when both are in the same
    document, `j ≤ p` if `causal`, and `p − j < window` if there is one. Query head `h` reads KV head `h // (Hq / Hkv)`.

    Args:
        q: `[B, Tq, Hq, D]`, with `Tq ≤ T`.
        k: `[B, T, Hkv, D]`, cast to `q`'s dtype.
        v: like `k`.
        causal: whether later keys are hidden.
        window: how far back a query sees, counting its own position.
        scale: multiplies `q·k`; `D**-0.5` by default.
        segment_ids: `[B, T]`. A document is a run of equal ids, and a negative id is padding.
        mask: true, or 1, where a query may see a key. It broadcasts to `[B, Hq, Tq, T]`, and only hides more keys:
            `causal` still applies. A query that sees no key gives what padding does. It takes the XLA form.
        bias: added to the scaled logits, and broadcast in the same way. It takes the XLA form.
        return_lse: also return the log of each softmax's denominator.
        implementation: `"mosaic"`, `"triton"`, `"xla"`, or `None` for the fastest that applies.

    Returns:
        `out`, like `q`; or `(out, lse)`, with a float32 `lse` `[B, Tq, Hq]`. Padding gives 0 and −inf.

    Examples:
        With equal scores, each token averages the values that it sees:

        >>> q = k = jnp.zeros((4, 1, 1))
        >>> v = jnp.array([2.0, 4.0, 6.0, 8.0]).reshape(4, 1, 1)
        >>> print(jaxkern.attention(q, k, v).ravel())
        [2. 3. 4. 5.]
        >>> print(jaxkern.attention(q, k, v, segment_ids=jnp.array([0, 0, 1, 1])).ravel())
        [2. 3. 6. 7.]
    """
    shapes = checks.Shapes()
    inputs = Inputs.checked(shapes, q, k, segment_ids, None)
    q, scale = fold_scale(inputs.q, scale)
    inputs = inputs._replace(q=q, v=shapes.floats("v", v, "*B T Hkv D"))
    causal, return_lse = checks.flag("causal", causal), checks.flag("return_lse", return_lse)
    window = None if window is None else min(checks.integer("window", window), shapes["T"])
    if mask is None and bias is None:
        choice = choose("attention", implementation, q)
        out, lse = dense(inputs, choice=choice, scale=scale, causal=causal, window=window)
    else:
        mask, bias = pairs.checked(shapes, mask, bias)
        choose("attention", implementation, q, "the kernels take no mask or bias, only causal, window and segment_ids")
        out, lse = _with_pairs(inputs, mask, bias, scale=scale, causal=causal, window=window)
    return (out, lse) if return_lse else out


def choose(operation: str, implementation: Any, q: jax.Array, obstacle: str | None = None) -> dispatch.Choice:
    """`obstacle` stands in the way of both kinds of kernel."""
    shared = dispatch.needs_16_bits("q", q) or obstacle
    triton = [shared or triton_support.too_wide(q.shape[-1])]
    return dispatch.choose(operation, implementation, shared or launch.obstacle(q), triton=triton)


@functools.partial(jax.jit, static_argnames=("choice", "scale", "causal", "window"))
def dense(inputs: Inputs, *, choice: dispatch.Choice, scale: float, causal: bool, window: int | None) -> tuple:
    spans = lambda x: dataclasses.replace(x.spans(), causal=causal, window=window)
    return run(
        choice,
        inputs,
        portable=lambda x: xla.attend(x.q, x.k, x.v, spans(x), scale),
        forward=lambda x: launch.attend(choice, x.q, x.k, x.v, spans(x), scale),
        backward=lambda x, queries: launch.gradients(choice, queries, x.k, x.v, spans(x), scale),
    )


@functools.partial(jax.jit, static_argnames=("scale", "causal", "window"))
def _with_pairs(inputs: Inputs, mask: Any, bias: Any, *, scale: float, causal: bool, window: int | None) -> tuple:
    def form(*args: Any) -> tuple:
        x, mask, bias = Inputs(*args[:-2]), *args[-2:]
        spans = dataclasses.replace(x.spans(), causal=causal, window=window)
        return xla.attend(x.q, x.k.astype(x.q.dtype), x.v.astype(x.q.dtype), spans, scale, mask, bias)

    if not inputs.q.size:
        return _nothing(inputs.q)
    layout = Layout(INPUTS | {"mask": pairs.pattern(mask), "bias": pairs.pattern(bias)}, outputs=_RESULTS)
    return transforms.portable(form, layout, *inputs, mask, bias)


def _nothing(q: jax.Array) -> tuple:
    return jnp.zeros_like(q), jnp.zeros_like(q[..., 0], xla.wide(q))


def run(
    choice: dispatch.Choice,
    inputs: Inputs,
    *,
    portable: Callable[[Inputs], tuple],
    forward: Callable[[Inputs], tuple],
    backward: Callable[[Inputs, Queries], tuple],
) -> tuple:
    """`(out, lse)` by the chosen form. The forms see one batch axis."""
    q = inputs.q
    if not q.size:
        return _nothing(q)

    @kernel_settings()
    def kernel_forward(*args: Any, keep: bool) -> tuple:
        return forward(Inputs(*args)) * (2 if keep else 1)

    @kernel_settings()
    def kernel_backward(*args: Any) -> tuple:
        return backward(Inputs(*args[: len(inputs)]), Queries.of(args[0], *args[len(inputs) :]))

    return dispatch.run(
        choice,
        functools.partial(
            transforms.kernel_with_vjp, kernel_forward, kernel_backward, _LAYOUT, name=ATTENTION_RESIDUALS
        ),
        portable_form(portable, _LAYOUT),
        *inputs._replace(k=inputs.k.astype(q.dtype), v=inputs.v.astype(q.dtype)),
    )


@contextlib.contextmanager
def kernel_settings() -> Iterator[None]:
    """The kernels and the code around them count in 32 bits, whatever the caller has set."""
    with jax.enable_x64(False):
        yield


def portable_form(f: Callable[[Inputs], tuple], layout: Layout) -> Callable[..., tuple]:
    """For `jax.numpy` code on one batch axis; the result takes the fields of `Inputs` with any number."""
    return functools.partial(transforms.portable, lambda *args: f(Inputs(*args)), layout)
