"""Bad formats, sizes, scales and saved caches raise, and say what would work."""

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import PagedKVCache
from tests import interpreter


def create(dim=32, page=8, **options):
    return PagedKVCache.create(2, page, 3, dim, **options)


def restore(**changes):
    saved = create(k_format="fp8", v_format="turbo2").to_dict() | changes
    return PagedKVCache.from_dict({key: x for key, x in saved.items() if x is not None})


def gather(change):
    return jaxkern.gather_kv(jax.tree.map(change, create(k_format="turbo4")), np.arange(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: create(k_format="turbo5"), ValueError, "bf16.*fp8', 'nvfp4', 'turbo8', 'turbo4', 'turbo3', 'turbo2"),
        (lambda: create(96, v_format="turbo4"), ValueError, "v_format 'turbo4'.*power of two.*96: 'bf16'.*'nvfp4'$"),
        (lambda: create(8, k_format="turbo8"), ValueError, "head_dim is 8.*from 16 up"),
        (lambda: create(72, k_format="nvfp4"), ValueError, "multiple of 16.*72: 'bf16', 'fp16', 'fp32'$"),
        (lambda: create(k_format="turbo4", v_scale=2), ValueError, "v_scale is 2; it should be 1.*fp8 and nvfp4"),
        (lambda: create(k_format="fp8", k_scale=[1, 2]), ValueError, r"k_scale has shape \(2,\).*Hkv = 3"),
        (lambda: create(k_format="fp8", k_scale=0), ValueError, "k_scale is 0; it should be positive"),
        (lambda: create(k_format="fp8", v_scale=[1, np.nan, 1]), ValueError, "v_scale is .* positive and finite"),
        (lambda: create(k_format="fp8", k_scale="1"), TypeError, "k_scale is '1'; it should be a number"),
        (lambda: restore(k_scale=None), ValueError, "saved has no 'k_scale'"),
        (lambda: restore(k_scale=np.float32([1, -1, 1])), ValueError, "k_scale is .* should be positive"),
        (lambda: restore(v_format="turbo3"), ValueError, r"v_pages has shape \(2, 1, 3, 80\).*\[2, 1, 3, 112\]"),
        (lambda: restore(v_pages=np.zeros((2, 1, 3, 80), np.int8)), TypeError, "v_pages has dtype int8.*uint8"),
        (lambda: restore(v_shape=np.array([2, 8, 3])), ValueError, "v_shape has shape"),
        (lambda: restore(v_shape=np.array([2, 0, 3, 32])), ValueError, "an entry of v_shape is 0"),
        (lambda: restore(k_format="fp32", k_pages=np.zeros((2, 4, 3, 32), np.uint32)), ValueError, "page_size = 4"),
        (lambda: gather(lambda x: x.astype("float32")), TypeError, "k_pages has dtype float32.*should be uint8"),
        (lambda: gather(lambda x: x[..., :8]), ValueError, "k_pages has shape"),
    ],
)  # fmt: skip
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("dim", "page", "message"), [(512, 8, "take 64, 128, 256"), (64, 12, "multiples of 8")])
def test_the_kernels_say_what_they_take(dim, page, message):
    cache, x, zero = create(dim, page, k_format="fp8"), np.zeros((1, 1, 3, dim), np.float16), np.zeros((1, 1), int)
    with interpreter.interpret():
        with pytest.raises(ValueError, match=message):
            jaxkern.paged_attention(x, cache, zero, zero[0], implementation="mosaic")
        with pytest.raises(ValueError, match=message):
            jaxkern.append_kv(cache, x, x, zero, implementation="mosaic")
