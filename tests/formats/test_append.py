"""The append kernel stores what the XLA form stores, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from tests.formats.cases import SCALED
from tests.helpers import assert_same_bits, on_gpu


@pytest.mark.parametrize(
    ("k_format", "v_format", "dim", "dtype"),
    [
        ("turbo2", "nvfp4", 64, "float16"),
        on_gpu("turbo3", "nvfp4", 64, "bfloat16"),
        ("turbo8", "bf16", 128, "float32"),
        on_gpu("turbo4", "fp8", 128, "bfloat16"),
        on_gpu("turbo2", "turbo8", 256, "float16"),
    ],
)
def test_the_kernel_agrees_with_xla(kernels, k_format, v_format, dim, dtype):
    rng = np.random.default_rng(0)
    scales = {"v_scale": [0.5, 0.01, 3]} if v_format in SCALED else {}
    cache = jaxkern.PagedKVCache.create(5, 24, 3, dim, k_format=k_format, v_format=v_format, **scales)
    cache = jax.tree.map(lambda x: np.full_like(x, 0x5A) if x.dtype == np.uint8 else x, cache)
    slots = rng.permutation(96)[:26].astype(np.int32).reshape(2, 13)
    slots[1, :4] = -1, 120, 2**31 - 1, -(2**31)
    x = rng.standard_normal((2, 2, 13, 3, dim)) * 10 ** rng.uniform(-3, 3, (2, 2, 13, 3, 1))
    # The constant vector has exact zeros after its rotation.
    x[:, 0, 0], x[:, 0, 1, 0, 9], x[:, 0, 2, 1, 40], x[:, 0, 3] = 0, np.nan, -np.inf, 6e4
    k, v = x.astype(jnp.dtype(dtype))

    got, want = (jaxkern.append_kv(cache, k, v, slots, implementation=name) for name in ("mosaic", "xla"))
    untouched = ~np.isin(np.arange(120), slots)
    before, got, want = (np.array(jaxkern.gather_kv(c, np.arange(5)), np.float32) for c in (cache, got, want))
    assert_same_bits(got[:, untouched], before[:, untouched])
    got, want = got[:, ~untouched], want[:, ~untouched]
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    # The two add in different orders, so a value that lies almost midway between two levels may go either way.
    same = np.isclose(got, want, rtol=1e-6, atol=0, equal_nan=True).all(axis=-1)
    assert same.mean() > 0.95
    got, want = (np.nan_to_num(x).astype(np.float64) for x in (got, want))
    assert np.all(np.linalg.norm(got - want, axis=-1) <= 0.15 * np.linalg.norm(want, axis=-1))


@pytest.mark.parametrize(
    ("card", "format", "page", "dim", "chosen"),
    [
        ("H100", "turbo4", 16, 64, "mosaic"),
        ("H100", "bf16", 16, 64, "xla"),
        ("H100", "fp8", 16, 32, "xla"),
        ("H100", "fp8", 4, 64, "xla"),
        ("A100", "fp8", 16, 64, "xla"),
    ],
)
def test_the_kernel_is_the_default_and_a_call_without_one_does_not_warn(card, format, page, dim, chosen):
    cache, x = jaxkern.PagedKVCache.create(2, page, 1, dim, k_format=format), np.ones((3, 1, dim), np.float32)
    [step] = jaxkern.explain(jaxkern.append_kv, cache, x, x, np.arange(3), device=card).steps
    assert (step.implementation, step.fallback) == (chosen, False)


def test_the_default_for_a_gpu_still_runs_on_a_cpu_and_under_jvp():
    cache, x = jaxkern.PagedKVCache.create(1, 8, 1, 64, k_format="fp8"), np.ones((3, 1, 64), np.float32)
    stored = lambda x: jaxkern.gather_kv(jaxkern.append_kv(cache, x, x, np.arange(3)), np.arange(1))[0][:3]
    with jaxkern.target("H100"), jax.default_device(jax.devices("cpu")[0]):
        assert_same_bits(jax.jit(lambda x: jax.jvp(stored, (x,), (x,)))(x), (x, 0 * x))
