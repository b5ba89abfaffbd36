"""`attention`: its checks, and its choice between the dense forms."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._attention import forms, pairs, xla
from jaxkern._attention.dense import launch
from jaxkern._attention.forms import Inputs
from jaxkern._attention.scoring import Scoring
from jaxkern._attention.spans import Spans
from jaxkern._common import checks, dispatch, promotion, transforms
from jaxkern._common.floats import LOG2_E, wide_dtype
from jaxkern._common.layout import Layout
from jaxkern._flash.key_tile import Queries
from jaxkern._flash.scale import Scale


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static in a call."""

    scale: float | None  # None if it is traced.
    deterministic: bool
    causal: bool = True
    window: int | None = None
    soft_cap: float | None = None

    def on(self, x: Inputs, scale: Scale) -> tuple[Spans, Scoring]:
        spans = x.spans(self.causal, self.window)
        sinks = None if x.sinks is None else jnp.where(spans.real_queries[..., None], x.sinks[:, None], -jnp.inf)
        return spans, Scoring(scale, self.soft_cap, sinks)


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
    kv_lens: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    implementation: dispatch.Implementation | None = None,
) -> Any:
    """Dense softmax attention. Differentiable in `q`, `k`, `v`, `sinks`, `bias` and a traced `scale`.

    The queries are the last `Tq` of the `T` tokens. The one at position `p` sees key `j` when both are in the same
    document, `j ≤ p` if `causal`, and `p − j < window` if there is one. Query head `h` reads KV head `h // (Hq / Hkv)`.

    Args:
        q: `[B, Tq, Hq, D]`. `Tq` may exceed `T` only without `causal` and `segment_ids`.
        k: `[B, T, Hkv, D]`, cast to `q`'s dtype.
        v: `[B, T, Hkv, Dv]`, cast likewise.
        causal: whether later keys are hidden.
        window: how far back a query sees, counting its own position.
        scale: multiplies `q·k`; `D**-0.5` by default.
        segment_ids: `[B, T]`. A document is a run of equal ids, and a negative id is padding. An unsigned dtype
            rules padding out, and so spares the kernels the copies that clear it.
        kv_lens: `[B]`, how many keys are real; clipped to `[0, T]`. If `causal`, the queries are the tokens that end
            there, and those that would come before the first are padding. If not, it only hides keys.
        soft_cap: maps a scaled logit `x` to `soft_cap · tanh(x / soft_cap)`.
        sinks: `[Hq]`, one more logit for each head, which has no value. It is neither scaled nor capped.
        mask: true, or 1, where a query may see a key. It broadcasts to `[B, Hq, Tq, T]`, and only hides more keys:
            `causal` still applies. It takes the XLA form.
        bias: added to the logits after `soft_cap`, and broadcast in the same way. It takes the XLA form.
        deterministic: give gradients with the same bits on every run, which for some shapes takes longer.
        return_lse: also return the log of each softmax's denominator, sink included.
        implementation: `"mosaic"`, `"triton"`, `"xla"`, or `None` for the fastest that applies.

    Returns:
        `out`, `[B, Tq, Hq, Dv]` in `q`'s dtype; or `(out, lse)`, with a float32 `lse` `[B, Tq, Hq]`. Padding gives 0
        and −inf. So does a query that sees no key, except that its `lse` is its sink if it has one.

    Examples:
        With equal scores, each token averages the values that it sees:

        >>> q = k = jnp.zeros((4, 1, 1))
        >>> v = jnp.array([2.0, 4.0, 6.0, 8.0]).reshape(4, 1, 1)
        >>> print(jaxkern.attention(q, k, v).ravel())
        [2. 3. 4. 5.]
        >>> print(jaxkern.attention(q, k, v, segment_ids=jnp.array([0, 0, 1, 1])).ravel())
        [2. 3. 6. 7.]
    """
    shapes, causal = checks.Shapes(), checks.flag("causal", causal)
    inputs, static_scale = Inputs.checked(shapes, q, k, segment_ids, kv_lens, causal=causal).with_scale(scale)
    inputs = inputs._replace(v=shapes.floats("v", v, "*B T Hkv Dv"))
    if not shapes["Dv"]:
        raise ValueError(f"v has shape {inputs.v.shape}; its head size should be at least 1")
    if sinks is not None:
        inputs = inputs._replace(sinks=shapes.floats("sinks", sinks, "Hq").astype(wide_dtype(inputs.q.dtype)))
    options = Options(
        scale=static_scale,
        deterministic=checks.flag("deterministic", deterministic),
        causal=causal,
        window=None if window is None else min(checks.integer("window", window), shapes["T"]),
        soft_cap=None if soft_cap is None else checks.number("soft_cap", soft_cap, positive=True),
    )
    return_lse = checks.flag("return_lse", return_lse)
    if mask is None and bias is None:
        out, lse = dense(inputs, choice=forms.choose("attention", implementation, inputs, dense=True), options=options)
    else:
        mask, bias = pairs.checked(shapes, mask, bias)
        obstacle = "the kernels take no mask or bias, only causal, window, segment_ids and kv_lens"
        forms.choose("attention", implementation, inputs, obstacle, dense=True)
        out, lse = _with_pairs(inputs, mask, bias, options=options)
    return (out, lse) if return_lse else out


@functools.partial(jax.jit, static_argnames=("choice", "options"))
def dense(inputs: Inputs, *, choice: dispatch.Choice, options: Options) -> tuple:
    """`(out, lse)`."""

    def backward(x: Inputs, scale: Scale, queries: Queries) -> tuple:
        spans, scoring = options.on(x, scale)
        gradients = launch.gradients(choice, queries, x.k, x.v, spans, scoring, options.deterministic)
        if scoring.sinks is None:
            return *gradients, None
        return *gradients, -jnp.sum(jnp.exp2(scoring.sinks * LOG2_E - queries.lse) * queries.delta, axis=1)

    # Beside kernels the XLA form is traced only in case the program goes to a CPU, and should not slow their tracing.
    skip = choice.implementation == "xla"
    return forms.run(
        choice,
        inputs,
        options.scale,
        portable=lambda x, scale: xla.attend(x.q, x.k, x.v, *options.on(x, scale), skip=skip),
        forward=lambda x, scale: launch.attend(choice, x.q, x.k, x.v, *options.on(x, scale)),
        backward=backward,
        dense=True,
    )


@functools.partial(jax.jit, static_argnames="options")
def _with_pairs(inputs: Inputs, mask: Any, bias: Any, *, options: Options) -> tuple:
    def form(*args: Any) -> tuple:
        x = Inputs(*args[:-2])
        mask, bias = (None if y is None else functools.partial(pairs.window, y, x.k.shape[2]) for y in args[-2:])
        k, v = x.k.astype(x.q.dtype), x.v.astype(x.q.dtype)
        return xla.attend(x.q, k, v, *options.on(x, x.scale_or(options.scale)), mask, bias)

    if not (inputs.q.size and inputs.k.size):
        return forms.without_keys(inputs)
    layout = Layout(forms.INPUTS | {"mask": pairs.pattern(mask), "bias": pairs.pattern(bias)}, outputs=forms.RESULTS)
    return transforms.portable(form, layout, *inputs.batched(), mask, bias)
