"""Calls that between them launch every kernel, at ragged sizes and with indices outside their arrays.

Each takes `n`, which multiplies its size, and returns a function of `(args, implementation=)` and its `args`.
"""

import functools

import jax
import numpy as np

import jaxkern
from jaxkern._weights import samples
from tests.block import cases as block
from tests.delta_rule import cases as delta
from tests.experts import cases as experts
from tests.moba import cases as moba
from tests.paged import cases as paged
from tests.paged import moba_cases
from tests.weights.cases import normal

WILD = -1, 2**31 - 1, -(2**31)


def with_gradients(f):
    """For the first of `args`. The results serve as their own cotangents."""

    def run(args, **options):
        results, pull_back = jax.vjp(lambda x: f(x, *args[1:], **options), args[0])
        return results, pull_back(results)

    return run


def _sequences(lengths, n):
    """`cu_seqlens`, `slots` and `read_slots`, for a pool with a slot for each sequence. The last offset overshoots."""
    offsets = np.cumsum([0, *lengths * n], dtype=np.int32)
    slots = np.random.default_rng(0).permutation(len(offsets) - 1).astype(np.int32)
    reads = slots.copy()
    slots[1:3], reads[3], offsets[-1] = WILD[:2], WILD[2], offsets[-1] + 1
    return offsets, slots, reads


def delta_training(n, by_channel=False, dtype="bfloat16", sizes=(128, 128), **config):
    ids = delta.ids((-1, 3), (0, 141 * n), (1, 1), (0, 60 * n), (-1, 9))
    x, config = (
        delta.inputs(ids.shape, (min(n, 8), min(2 * n, 16)), sizes, dtype, decay=4096, by_channel=by_channel),
        jaxkern.DeltaRuleConfig(**config),
    )
    call = lambda x, ids, **how: jaxkern.gated_delta_rule(*x, segment_ids=ids, normalize_qk=True, config=config, **how)
    return with_gradients(call), (x, ids)


def delta_serving(n, lengths, by_channel=False, pool="float32"):
    offsets, slots, reads = _sequences(lengths, n)
    x = delta.inputs((offsets[-1] - 1,), (2, 4), slots=len(slots), by_channel=by_channel)
    x = x._replace(state=x.state.astype(pool))
    call = functools.partial(jaxkern.ragged_gated_delta_rule, max_seqlen=max(lengths) + 1)
    return lambda args, **how: call(*args[:-1], read_slots=args[-1], **how), (*x, offsets, slots, reads)


def delta_saving(n):
    """Each sequence of 5 tokens saves its second state, to a 16-bit pool. The others take the chunked kernels."""
    offsets, slots, reads = _sequences([5, 9, 0, 70, 129], n)
    x, saves = delta.inputs((offsets[-1] - 1,), (2, 4), slots=len(slots) + n), np.full(offsets[-1] - 1, WILD[1])
    saves[offsets[:-1:5] + 1] = len(slots) + np.arange(n)
    x = x._replace(state=x.state.astype(x.q.dtype))
    call = functools.partial(jaxkern.ragged_gated_delta_rule, read_slots=reads, save_slots=saves)
    return lambda args, **how: call(*args, **how), (*x, offsets, slots)


def delta_ragged_training(n, **config):
    offsets, slots, reads = _sequences([5, 9, 0, 70, 129], n)
    call = functools.partial(
        jaxkern.ragged_gated_delta_rule, read_slots=reads, config=jaxkern.DeltaRuleConfig(**config)
    )
    x = delta.inputs((offsets[-1] - 1,), (2, 4), slots=len(slots))
    return with_gradients(lambda x, *indices, **how: call(*x, *indices, **how)), (x, offsets, slots)


def _paged(n):
    return paged.problem([1, 70, 0, 3, 1] * n, [700, 131, 9, 2, 0] * n, heads=(6, 2), dim=128, tokens=76 * n)


def paged_serving(n):
    p = _paged(n)
    return lambda args, **how: paged.attend(*args, **how), (p.floats, p.indices)


def paged_narrow(n):
    """Its prefill has three consumers."""
    p = paged.problem([700 + n, 3], [900 * n, 9], heads=(6, 2), dim=64, tokens=705 + n)
    return lambda args, **how: paged.attend(*args, **how), (p.floats, p.indices)


def paged_training(n):
    p = _paged(n)
    return with_gradients(paged.attend), (p.floats, p.indices)


def paged_quantised(n, k_format, v_format):
    def call(args, **how):
        (q, k, v, _), slots, indices = args
        cache = jaxkern.PagedKVCache.create(*k.shape, k_format=k_format, v_format=v_format)
        return jaxkern.paged_attention(q, jaxkern.append_kv(cache, k, v, slots, **how), **indices, **how)

    p = _paged(n)
    slots = np.arange(np.prod(p.k.shape[:2]), dtype=np.int32).reshape(p.k.shape[:2])
    slots[0, :3] = WILD  # No sequence reads this page.
    return call, (p.floats, slots, p.indices)


def paged_moba(n, formats=()):
    def call(args, **how):
        q, k, v, indices = args
        return moba_cases.attend(q, moba_cases.filled(k, v, *formats), indices, block_size=32, top_k=2, **how)

    p = _paged(n)
    return call, (*p.floats[:3], p.indices)


def moba_training(n):
    p = moba.problem(333 * n, heads=(4, 2), dim=128, segment_ids=moba.documents([281 * n, -5 * n, 47 * n]))
    call = lambda x, indices, **how: jaxkern.moba_attention(*x, block_size=64, top_k=2, **indices, **how)
    return with_gradients(call), (p[:3], p.indices)


def moba_float32(n):
    """It launches the dense kernels too."""
    q, k, v = (normal(seed, 1, 333 * n, heads, 128, dtype="float32") for seed, heads in enumerate((4, 2, 2)))
    return with_gradients(lambda x, **how: jaxkern.moba_attention(*x, block_size=64, top_k=2, **how)), ((q, k, v),)


def moba_small_blocks(n):
    p = moba.problem(900 * n, heads=(4, 2), dim=128)
    options = {"block_size": 20, "top_k": 40, "deterministic": True}
    return with_gradients(lambda x, **how: jaxkern.moba_attention(*x, **options, **how)), (p[:3],)


def attention_options(n):
    """The scale is an argument, and so traced."""
    q, k, v, sinks = (
        normal(seed, *shape)
        for seed, shape in enumerate([(3, 150 * n, 4, 192), (3, 333 * n, 2, 192), (3, 333 * n, 2, 128), (4,)])
    )

    def call(x, kv_lens, **how):
        return jaxkern.attention(
            *x[:3], sinks=x[3], scale=x[4], kv_lens=kv_lens, soft_cap=5.0, deterministic=True, **how
        )

    return with_gradients(call), ((q, k, v, sinks, np.float32(0.1)), np.int32([301 * n, WILD[1], WILD[0]]))


def attention_training(n, dim=256, kv_heads=2):
    """It has more tiles than an H100 has SMs."""
    n = min(n, 4)
    p = moba.problem(333 * n, heads=(48, kv_heads), dim=dim, segment_ids=moba.documents([281 * n, -5 * n, 47 * n]))
    return with_gradients(lambda x, indices, **how: jaxkern.attention(*x, **indices, **how)), (p[:3], p.indices)


def attention_long(n):
    """The forward has three consumers, and each query head adds its own share of dk and dv."""
    p = moba.problem(4100 + 33 * n, heads=(2, 1), dim=64)
    return with_gradients(lambda x, **how: jaxkern.attention(*x, **how)), (p[:3],)


def moba_given_blocks(n):
    p = moba.problem(333 * n, queries=77, heads=(4, 2), dim=128, kv_lens=[301 * n, WILD[1], WILD[0]])
    blocks = moba.random_blocks(p, 64, 3).astype(np.int32)
    blocks[:, ::5] = WILD
    call = lambda args, **how: jaxkern.moba_attention(*args[0], block_size=64, top_k=3, **args[1], **how)
    return call, (p[:3], p.indices | {"blocks": blocks})


def matmul(n, rows, columns=1024, config=None, formats=("Q3_K", "Q4_K", "INT4", "FP8")):
    weights = [samples.weight(name, 48 * n, columns) for name in formats]
    call = lambda args, **how: jaxkern.fused_projections(*args, config=config, **how)
    return call, (normal(0, rows, columns), weights)


def matmul_prologue(n, columns, **config):
    x, gate, norm = normal(0, 3, columns), normal(1, 3, columns), normal(2, columns, dtype="float32")
    weights = [samples.weight(name, 48 * n, columns) for name in ("Q4_K", "FP8")]
    call = functools.partial(jaxkern.fused_projections, config=jaxkern.ProjectionConfig(**config))
    return lambda args, **how: call(*args[:2], input_norm=args[2], input_gate=args[3], **how), (x, weights, norm, gate)


def _experts(tokens, formats):
    x, picks, *rest = experts.layer(tokens, count=5, top=3, hidden=320, inner=192, formats=formats)
    picks[1] = WILD
    return x, picks, *rest


def experts_serving(n, tokens, path):
    call = functools.partial(jaxkern.routed_experts, config=jaxkern.ExpertsConfig(path=path))
    return lambda args, **how: call(*args, **how), _experts(tokens * min(n, 8), ("Q8_0", "bfloat16", "INT4"))


def experts_training(n):
    x, picks, weights, gate, up, down = _experts(111 * n, ("bfloat16", "Q8_0", "bfloat16"))
    call = lambda own, picks, up, **how: jaxkern.routed_experts(own[0], picks, *own[1:3], up, own[3], **how)
    return with_gradients(call), ((x, weights, gate, down), picks, up)


def grouped_training(n):
    sizes = np.array([70 * n, WILD[2], 0, 131 * n, 1], np.int32)
    call = lambda own, sizes, **how: jaxkern.grouped_matmul(*own, sizes, **how)
    return with_gradients(call), ((normal(0, 222 * n, 128), experts.stack("bfloat16", 5, 320, 128)), sizes)


def rope(n):
    positions = np.resize(np.array([*WILD, 5], np.int32), 37 * n)
    args = normal(0, 37 * n, 3, 256), normal(1, 37 * n, 1, 256), positions, normal(2, 256), normal(3, 256)
    return lambda args, **how: jaxkern.qk_norm_rope(*args, rotary_dim=64, **how), args


def block_training(n):
    ids = delta.ids((-1, 3), (0, 70 * n), (1, 2), (0, 30 * n))  # Too many rows for a fused residual.
    call = lambda x, ids, **how: jaxkern.gated_delta_net(*x, segment_ids=ids, **how)
    return with_gradients(call), (block.inputs(block.FOR_KERNELS, "bfloat16", (1,), ids.size), ids)


def block_serving(n, lengths=(1, 2, 0, 3, 1), sizes=block.FOR_KERNELS):
    offsets, slots, reads = _sequences(lengths, n)
    params = block.params(sizes, "bfloat16")
    x, pool = normal(0, offsets[-1] - 1, 128), block.state(params, (len(slots),), "bfloat16")
    call = lambda args, **how: jaxkern.ragged_gated_delta_net(*args[:-1], read_slots=args[-1], max_seqlen=4, **how)
    return call, (params, x, pool, offsets, slots, reads)


EVERYWHERE = {
    "delta_training": delta_training,
    "delta_in_pieces": functools.partial(delta_training, pieces=3),
    "delta_prefill": functools.partial(delta_serving, lengths=[5, 9, 0, 70, 129]),
    "delta_decode": functools.partial(delta_serving, lengths=[1, 1, 0, 3, 1]),
    "delta_decode_16_bit": functools.partial(delta_serving, lengths=[1, 1, 0, 3, 1], pool="bfloat16"),
    "delta_saving": delta_saving,
    "delta_ragged_training": functools.partial(delta_ragged_training, v_splits=2),
    "paged_serving": paged_serving,
    "paged_moba": paged_moba,
    "moba_training": moba_training,
    "moba_given_blocks": moba_given_blocks,
    "moba_small_blocks": moba_small_blocks,
    "attention_options": attention_options,
}
TRITON_ONLY = {"delta_float32": functools.partial(delta_training, dtype="float32"), "moba_float32": moba_float32}
MOSAIC_ONLY = {
    "delta_wide_values": functools.partial(delta_training, sizes=(64, 320)),
    "delta_fused": functools.partial(delta_training, v_splits=1, pieces=1),
    "delta_ragged_fused": functools.partial(delta_ragged_training, v_splits=1),
    "delta_channels": functools.partial(delta_training, by_channel=True, pieces=3),
    "delta_channels_decode": functools.partial(delta_serving, lengths=[1, 1, 0, 3, 1], by_channel=True),
    "paged_narrow": paged_narrow,
    "paged_training": paged_training,
    "paged_fp8_turbo4": functools.partial(paged_quantised, k_format="fp8", v_format="turbo4"),
    "paged_turbo2_nvfp4": functools.partial(paged_quantised, k_format="turbo2", v_format="nvfp4"),
    "paged_moba_quantised": functools.partial(paged_moba, formats=("fp8", "turbo4")),
    "matmul_few_rows": functools.partial(matmul, rows=3),
    "matmul_in_passes": functools.partial(matmul, rows=333),
    "matmul_queued": functools.partial(
        matmul, rows=3, columns=3328, config=jaxkern.ProjectionConfig(slabs=2, warpgroups=1)
    ),
    "matmul_prologue": functools.partial(matmul_prologue, columns=1280),
    "matmul_prologue_queued": functools.partial(matmul_prologue, columns=3328, slabs=2, warpgroups=1),
    "matmul_other_formats": functools.partial(matmul, rows=3, columns=1280, formats=samples.OTHER_FORMATS),
    "matmul_other_formats_many_rows": functools.partial(matmul, rows=5500, formats=samples.OTHER_FORMATS),
    "matmul_many_rows": functools.partial(matmul, rows=5500),
    "matmul_shared": functools.partial(
        matmul, rows=61, config=jaxkern.ProjectionConfig(max_few_rows=0, jointly=True), formats=["Q4_K", "INT4"] * 3
    ),
    "matmul_unpacked": functools.partial(matmul, rows=9001, columns=1000, formats=["FP8"]),
    "experts_split_k": functools.partial(experts_serving, tokens=3, path="split_k"),
    "experts_panels": functools.partial(experts_serving, tokens=21, path="panels"),
    "experts_training": experts_training,
    "grouped_training": grouped_training,
    "rope": rope,
    "block_training": block_training,
    "block_serving": block_serving,
    "block_few_tokens": lambda n: block_serving(1, lengths=(1, 1, 0, 1, 1)),
    "block_one_launch": lambda n: block_serving(1, sizes=(128, (n + 1) // 2, (n + 1) // 2 * 2, 128, 128)),
    "attention_training": attention_training,
    "attention_narrow": functools.partial(attention_training, dim=72, kv_heads=48),
    "attention_long": attention_long,
}
