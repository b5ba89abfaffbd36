"""Bad arguments raise, and say which one, what it is and what it should be."""

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import PagedKVCache
from tests import interpreter
from tests.paged.cases import problem

P = problem(3, [20, 7])


def attend(**changes):
    return jaxkern.paged_attention(**{"q": P.q, "cache": P.cache, **P.indices, **changes})


def saved(**changes):
    return {key: x for key, x in (P.cache.to_dict() | changes).items() if x is not None}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: attend(q=P.q[..., :8]), ValueError, r"q has shape \(2, 3, 4, 8\).*D = 64, as in cache.k_pages"),
        (lambda: attend(q=P.q[:, :, :3]), ValueError, "q has 3 heads; it should have a multiple of the cache's 2"),
        (lambda: attend(q=P.q.astype(np.int32)), TypeError, "q has dtype int32"),
        (lambda: attend(cache=(P.k, P.v)), TypeError, "(?s)cache is .* should be a PagedKVCache"),
        (lambda: attend(cache=PagedKVCache(P.k, P.v[1:])), ValueError, "cache.v_pages has shape"),
        (lambda: attend(page_table=P.table[:1]), ValueError, r"page_table has shape \(1, 3\)"),
        (lambda: attend(kv_lens=P.kv_lens * 1.0), TypeError, "kv_lens has dtype float64"),
        (lambda: attend(q=P.q[0]), ValueError, r"page_table has shape \(2, 3\)"),
        (lambda: attend(q=P.q[0], cu_q_lens=P.kv_lens), ValueError, r"cu_q_lens has shape \(2,\); it should be .*3"),
        (lambda: attend(q_offsets=P.table), ValueError, "q_offsets has shape"),
        (lambda: attend(sinks=np.zeros(2)), ValueError, "sinks has shape .* Hq = 4"),
        (lambda: attend(window=0), ValueError, "window is 0; it should be at least 1"),
        (lambda: jax.jit(lambda n: attend(window=n))(4), TypeError, "window is a traced value"),
        (lambda: attend(soft_cap=0), ValueError, "soft_cap is 0; it should be finite and positive"),
        (lambda: attend(scale=np.nan), ValueError, "scale is nan"),
        (lambda: attend(causal="no"), TypeError, "causal is 'no'"),
        (lambda: attend(max_q_len=1), ValueError, "max_q_len is 1; without cu_q_lens it should be at least T = 3"),
        (lambda: attend(config={}), TypeError, "config is {}; it should be a PagedAttentionConfig"),
        (lambda: jaxkern.PagedAttentionConfig(tile_keys=96), ValueError, "tile_keys is 96; it should be 64 or 128"),
        (lambda: PagedKVCache.create(0, 1, 1, 1), ValueError, "num_pages is 0"),
        (lambda: PagedKVCache.create(2**27, 16, 1, 1), ValueError, r"under 2\*\*31 slots"),
        (lambda: PagedKVCache.create(1, 1, 1, 1, v_format="int3"), ValueError, "v_format is 'int3'.*'bf16', 'fp16'"),
        (lambda: PagedKVCache.create(1, 1, 1, 1, k_scale=2.0), ValueError, "k_scale is 2.0; it should be 1"),
        (lambda: PagedKVCache.from_arrays(P.k[0], P.v[0]), ValueError, "k_pages has shape"),
        (lambda: PagedKVCache.from_dict(saved(version=2)), ValueError, "layout version 2; this release reads 1"),
        (lambda: PagedKVCache.from_dict(saved(v_pages=None)), ValueError, "saved has no 'v_pages'"),
        (lambda: PagedKVCache.from_dict(saved(k_format="fp32")), TypeError, "k_pages has dtype uint16.*uint32"),
        (lambda: jaxkern.append_kv(P.cache, P.k[0], P.v[0], np.arange(3)), ValueError, r"slots has shape \(3,\)"),
        (lambda: jaxkern.kv_slots(P.cache, P.table, np.arange(2), np.arange(3)), ValueError, "should broadcast"),
        (lambda: jaxkern.copy_pages(P.cache, np.arange(2), np.arange(3)), ValueError, "dst has shape"),
        (lambda: jaxkern.merge_attention([], []), ValueError, "at least one part"),
        (lambda: jaxkern.merge_attention([P.q] * 2, [P.q[..., 0]]), ValueError, "lses has 1 parts; it should have 2"),
        (lambda: jaxkern.merge_attention([P.q], [P.q[0, ..., 0]]), ValueError, r"outs\[0\] has shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("sizes", "q_dtype", "reason"),
    [
        ({"dim": 96}, "bfloat16", "the head size is 96, and the kernels take 64, 128, 256, 512"),
        ({"page": 1}, "bfloat16", "the page size is 1, and the kernels take multiples of 8"),
        ({}, "float32", "q is float32"),
        ({}, "float16", "q is float16 and the cache is bf16/bf16"),
    ],
)
def test_what_the_kernels_cannot_take_raises_if_they_are_named_and_warns_if_not(monkeypatch, sizes, q_dtype, reason):
    monkeypatch.setattr(jaxkern._common.device, "current", lambda: interpreter.H100)
    monkeypatch.setattr(jaxkern._common.dispatch, "_warned", set())
    p = problem(1, [4], **sizes)
    call = lambda **options: jaxkern.paged_attention(p.q.astype(q_dtype), p.cache, **p.indices, **options)
    with pytest.raises(ValueError, match=reason):
        call(implementation="mosaic")
    with pytest.warns(jaxkern.FallbackWarning, match=reason):
        jax.eval_shape(call)
