"""jax-linear-attention's Mosaic kernels for the delta rule, called as ours are."""

import importlib.util

from jax import Array

NAME = "jax-linear-attention"
INSTALLED = importlib.util.find_spec("jla") is not None


def with_normalized_qk(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> tuple[Array, Array]:
    from jla.ops import linear_attention

    kind = "kda" if g.ndim == v.ndim else "gated_deltanet"
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm": True, "impl": "mosaic_gpu"}
    return linear_attention(kind, q, k, v, g=g, beta=beta, **options)
