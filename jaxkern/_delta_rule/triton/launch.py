"""Readies the tokens in plain JAX, divides the work, and runs the kernels. The interface is the Mosaic kernels'."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxkern._common import device
from jaxkern._common.floats import LOG2_E
from jaxkern._common.masking import only
from jaxkern._delta_rule import sequences
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.sequences import CHUNK, WIPE, Span
from jaxkern._delta_rule.triton.gradients import delta_rule_gradients
from jaxkern._delta_rule.triton.prepare import delta_rule_prepare
from jaxkern._delta_rule.triton.scan import delta_rule_recurrent, delta_rule_scan
from jaxkern._delta_rule.triton.scan_float32 import delta_rule_scan_float32
from jaxkern._flash.scale import Scale, scale_input
from jaxkern._triton.launch import is_roomy, launch, padded, reads_shared_operands

_SHORTEST_PIECE = 24  # In chunks. Shorter ones do not repay the launches that compose them.
_FEWEST_PIECES = 4  # Finding the pieces' maps costs more than a scan.


class _Tokens(NamedTuple):
    """`[rows, T, heads, ...]`."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array

    def sizes(self, scale: Scale) -> dict[str, Any]:
        """The constants that every kernel takes."""
        (_, tokens, key_heads, key_size), (*_, heads, value_size) = self.k.shape, self.v.shape
        scale = scale if isinstance(scale, float) else 1.0  # A traced one is an input.
        names = "tokens", "key_heads", "heads", "group", "key_size", "value_size", "scale"
        return dict(
            zip(names, (tokens, key_heads, heads, heads // key_heads, key_size, value_size, scale), strict=True)
        )

    @property
    def wide(self) -> bool:
        """A float32 product holds three terms of each operand, so its kernels take small tiles."""
        return self.v.dtype == jnp.float32

    def state_type(self, count: int, width: int | None = None) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((count, self.v.shape[2], self.k.shape[3], width or self.v.shape[3]), jnp.float32)

    def without_padding(self, segment_ids: Array | None) -> "_Tokens":
        """Padding becomes zeros, which leave the state as it is, and a later document starts with a wipe."""
        cleared = _Tokens(*(_live(segment_ids, x) for x in self))
        return cleared._replace(g=sequences.with_documents(self.g, segment_ids))

    def for_chunks(self, normalize: bool) -> "_Tokens":
        """With q and k in float32, and a finite log decay."""
        q, k = (x.astype(jnp.float32) for x in self[:2])
        if normalize:
            q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        return self._replace(q=q, k=k, g=jnp.where(self.g <= WIPE / LOG2_E, WIPE / LOG2_E, self.g))

    def narrowed(self) -> "_Tokens":
        return self._replace(q=self.q.astype(self.v.dtype), k=self.k.astype(self.v.dtype))


def _input(scale: Scale) -> dict[str, Array | None]:
    return {"traced_scale": scale_input(scale)}


def _live(segment_ids: Array | None, x: Array) -> Array:
    return x if segment_ids is None else only(segment_ids >= 0, x)


def _prepare(x: _Tokens, scale: Scale, origins: Array, counts: Array) -> dict[str, Array]:
    """Results `[rows, heads, chunks, ...]`, for chunks of `counts` tokens from `origins`, both `[rows, chunks]`."""
    items = len(origins), x.v.shape[2], origins.shape[1]
    square, vector = ShapeDtypeStruct((*items, CHUNK, CHUNK), x.k.dtype), ShapeDtypeStruct((*items, CHUNK), jnp.float32)
    return launch(
        delta_rule_prepare,
        origins.size * x.k.shape[2],
        {"q": x.q, "k": x.k, "g": x.g * LOG2_E, "beta": x.beta, "origins": origins, "counts": counts} | _input(scale),
        {"solve": square, "scores": square, "gammas": vector, "betas": vector},
        stages=1,
        chunks=items[2],
        **x.sizes(scale),
    )


def _value_tile(x: _Tokens, config: DeltaRuleConfig, narrowest: int, widest: int, scans: int) -> int:
    """How many value channels a program takes: the most that leave work for every SM."""
    heads, size = x.v.shape[2:]
    wanted = size * heads * scans // device.sm_count() if config.v_splits is None else size // config.v_splits
    return min(max(padded(max(wanted, 1)), narrowest), widest, padded(size))


def _scan(
    x: _Tokens, scale: Scale, config: DeltaRuleConfig, prepared: dict, spans: Array, first: Array | None, **more: Any
) -> dict[str, Array]:
    """`more` holds the outputs that are wanted, of which `last` has to be one, and perhaps `reverse`."""
    outputs = {name: more.get(name) for name in ("out", "last", "states", "errors")}
    key_tile, width = padded(x.k.shape[3]), more["last"].shape[3]
    widest = 64 if key_tile <= 128 and reads_shared_operands() else 32
    value_tile = 32 if x.wide else _value_tile(x, config, 32, widest, len(spans))
    tiles = -(-width // value_tile)
    one_warpgroup = value_tile == 64 and device.current().capability == 90  # Two would compute the same 64 rows.
    return launch(
        delta_rule_scan_float32 if x.wide else delta_rule_scan,
        len(spans) * x.v.shape[2] * tiles,
        {"q": x.q, "k": x.k, "v": x.v, **prepared, "spans": spans, "first": first} | _input(scale),
        outputs,
        warps=8 if key_tile * value_tile > 128 * 32 and not one_warpgroup else 4,
        stages=2 if key_tile <= 128 and is_roomy() and not (x.wide and more.get("reverse")) else 1,  # Or it spills.
        **x.sizes(scale),
        chunks=prepared["gammas"].shape[2],
        key_tile=key_tile,
        value_tile=value_tile,
        tiles=tiles,
        width=width,
        pooled=not isinstance(more["last"], ShapeDtypeStruct),
        reverse=more.get("reverse", False),
    )


def _recurrent(
    x: _Tokens, scale: Scale, config: DeltaRuleConfig, normalize: bool, spans: Array, inputs: dict, **outputs: Any
) -> tuple[Array, Array]:
    key_tile, width = padded(x.k.shape[3]), x.v.shape[3]
    value_tile = _value_tile(x, config, 16, 128 * 64 // key_tile, len(spans))
    tiles, pooled = -(-width // value_tile), not isinstance(outputs["last"], ShapeDtypeStruct)
    results = launch(
        delta_rule_recurrent,
        len(spans) * x.v.shape[2] * tiles + (x.v.shape[1] if pooled else 0),
        {**x._asdict(), "spans": spans, "first": None, "saves": None, **inputs} | _input(scale),
        outputs,
        stages=1,
        **x.sizes(scale),
        key_tile=key_tile,
        value_tile=value_tile,
        tiles=tiles,
        width=width,
        sequences=len(spans),
        pooled=pooled,
        normalize=normalize,
    )
    return results["out"], results["last"]


def _sweep(
    x: _Tokens, scale: Scale, config: DeltaRuleConfig, prepared: dict, first: Array | None, reverse: bool, **kept: Any
) -> dict[str, Array]:
    """Scans whole rows. Where they are few, it cuts them into pieces, and first finds the state that each starts from.

    A piece maps `S` to `offset + matrix·S`. A scan from `[0 | I]` gives both, since V is zero past its own channels.
    """
    (rows, tokens, heads, size), key_size, chunks = x.v.shape, x.k.shape[3], prepared["gammas"].shape[2]
    scan = functools.partial(_scan, x, scale, config, prepared, reverse=reverse)
    outputs = {"out": ShapeDtypeStruct(x.v.shape, x.v.dtype), **kept}
    pieces = min(device.sm_count() // (rows * heads * -(-size // 64)), math.isqrt(chunks), chunks // _SHORTEST_PIECE)
    each = -(-chunks // (config.pieces or (pieces if pieces >= _FEWEST_PIECES else 1)))
    if each == chunks:
        return scan(sequences.whole_rows(rows, tokens), first, last=x.state_type(rows), **outputs)

    chunk, row = (a.ravel() for a in np.meshgrid(np.arange(0, chunks, each), np.arange(rows), indexing="ij"))
    slot = np.arange(len(row))
    span = Span(row, chunk * CHUNK, np.minimum(tokens - chunk * CHUNK, each * CHUNK), chunk, slot, slot)
    table = lambda span: jnp.asarray(np.stack(span, axis=1).astype(np.int32))
    eye = jnp.tile(jnp.eye(key_size, size + key_size, size, jnp.float32), (1, heads, 1, 1))
    maps = scan(table(span._replace(read=0 * slot)), eye, last=x.state_type(len(slot), size + key_size))["last"]

    def apply(state: Array, both: Array) -> tuple[Array, Array]:
        return both[..., :size] + jnp.matmul(both[..., size:], state, precision=lax.Precision.HIGHEST), state

    first = jnp.zeros((rows, heads, key_size, size), jnp.float32) if first is None else first
    _, entering = lax.scan(apply, first, maps.reshape(-1, rows, *maps.shape[1:]), reverse=reverse)
    ends = np.where(chunk == (0 if reverse else chunk[-1]), row, -1)
    return scan(table(span._replace(write=ends)), entering, last=x.state_type(rows), **outputs)


def _kept_types(x: _Tokens, prepared: dict) -> dict[str, ShapeDtypeStruct]:
    shapes = {"states": (x.v.shape[3], x.k.shape[3]), "errors": (CHUNK, x.v.shape[3])}
    return {
        name: ShapeDtypeStruct((*prepared["gammas"].shape[:3], *shape), x.v.dtype) for name, shape in shapes.items()
    }


def forward(
    *args: Any, scale: Scale, normalize_qk: bool, config: DeltaRuleConfig, keep: bool
) -> tuple[Array, Array, dict[str, Array]]:
    """From q, k, v, g, beta, the state and the segment ids: the output, the last state and what `backward` needs."""
    *tokens, first, segment_ids = args
    x = _Tokens(*tokens).without_padding(segment_ids)
    rows, length = x.v.shape[:2]
    if not keep and sequences.is_recurrent(config, length):
        outputs = {"out": ShapeDtypeStruct(x.v.shape, x.v.dtype), "last": x.state_type(rows)}
        spans = sequences.whole_rows(rows, length)
        return *_recurrent(x, scale, config, normalize_qk, spans, {"first": first}, **outputs), {}

    x, starts = x.for_chunks(normalize_qk).narrowed(), jnp.arange(0, length, CHUNK, jnp.int32)[None]
    origins = starts + jnp.arange(rows, dtype=jnp.int32)[:, None] * length
    prepared = _prepare(x, scale, origins, jnp.broadcast_to(length - starts, origins.shape))
    kept = _kept_types(x, prepared) if keep else {}
    results = _sweep(x, scale, config, prepared, first, False, **kept)
    return results["out"], results["last"], prepared | {name: results[name] for name in kept}


def backward(*args: Any, scale: Scale, normalize_qk: bool, config: DeltaRuleConfig) -> tuple[Array, ...]:
    """From the arguments of `forward`, what it kept and its results' cotangents: the gradients of all but the ids."""
    *tokens, _, segment_ids, kept, dout, dlast = args
    wide, pull_back = jax.vjp(lambda x: x.without_padding(segment_ids).for_chunks(normalize_qk), _Tokens(*tokens))
    x = wide.narrowed()._replace(v=_live(segment_ids, dout))
    back = _sweep(x, scale, config, _prepared(kept), dlast, True, states=_kept_types(x, kept)["states"])
    return *pull_back(_gradients(x, scale, kept, back))[0], back["last"]


def _prepared(kept: dict) -> dict[str, Array]:
    return {name: kept[name] for name in ("solve", "scores", "gammas", "betas")}


def _gradients(
    x: _Tokens, scale: Scale, kept: dict, back: dict, origins: Array | None = None, counts: Array | None = None
) -> _Tokens:
    """`x.v` is dO, and `back` the results of the reverse scan. Tokens in no chunk are left unset."""
    by_key, by_gate = ShapeDtypeStruct((*x.g.shape, x.k.shape[3]), x.k.dtype), ShapeDtypeStruct(x.g.shape, jnp.float32)
    optional = {"origins": origins, "counts": counts} | _input(scale)
    whole_panels = x.k.shape[3] % 16 == x.v.shape[3] % 16 == 0  # Otherwise four warps would spill.

    def run(key_panel: int, of_pairs: bool = True, of_states: bool = True) -> tuple[Array, ...]:
        results = launch(
            delta_rule_gradients,
            kept["gammas"].size // CHUNK,
            {"q": x.q, "k": x.k, **kept, "dstates": back["states"], "dout": x.v, "dv": back["out"], **optional},
            {"dq": by_key, "dk": by_key, "dg": by_gate, "dbeta": by_gate},
            warps=4 if x.wide and whole_panels else 8,
            stages=3 if is_roomy() else 1,
            chunks=kept["gammas"].shape[2],
            value_panel=16 if x.wide else 64,
            key_panel=key_panel,
            of_pairs=of_pairs,
            of_states=of_states,
            **x.sizes(scale),
        )
        dq, dk = (results[name].reshape(*x.k.shape[:3], -1, x.k.shape[3]).sum(3, jnp.float32) for name in ("dq", "dk"))
        return dq, dk, results["dg"], results["dbeta"]

    if x.wide:
        dq, dk, dg, dbeta = map(jnp.add, run(16, of_states=False), run(32, of_pairs=False))
    else:
        dq, dk, dg, dbeta = run(64 if reads_shared_operands() else 32)
    return _Tokens(dq, dk, back["out"], dg, dbeta)


def _pooled(args: Any) -> tuple[_Tokens, Array, Span[Array]]:
    """From `Batch.joined`. No index takes a kernel outside its arrays."""
    *tokens, pool, starts, lengths, reads, writes, _ = args
    span = sequences.in_bounds(starts, lengths, reads, writes, len(tokens[0]), len(pool))
    return _Tokens(*(a[None] for a in tokens)), pool, span


def decode(*args: Any, scale: Scale, normalize_qk: bool, config: DeltaRuleConfig) -> tuple[Array, Array]:
    """The output and the pool, a token at a time."""
    x, pool, span = _pooled(args)
    saves = None if args[-1] is None else sequences.in_pool(args[-1], len(pool))
    outputs = {"out": ShapeDtypeStruct(x.v.shape[1:], x.v.dtype), "last": pool}
    return _recurrent(x, scale, config, normalize_qk, jnp.stack(span, axis=1), {"saves": saves}, **outputs)


def ragged(
    *args: Any, rows: int, longest: int, scale: Scale, normalize_qk: bool, config: DeltaRuleConfig, keep: bool
) -> tuple[Array, Array, dict[str, Array]]:
    """The output, the pool and, with `keep`, what `ragged_backward` needs."""
    x, pool, span = _pooled(args)
    x = x.for_chunks(normalize_qk).narrowed()
    span, origins, live = sequences.cut_into_chunks(span, x.v.shape[1], rows)
    prepared = _prepare(x, scale, origins[None], live.sum(1, dtype=jnp.int32)[None])
    kept = _kept_types(x, prepared) if keep else {}
    outputs = {"out": jnp.zeros_like(x.v[0]), "last": pool, **kept}
    results = _scan(x, scale, config, prepared, jnp.stack(span, axis=1), None, **outputs)
    return results["out"], results["last"], prepared | {name: results[name] for name in kept}


def ragged_backward(
    *args: Any, rows: int, longest: int, scale: Scale, normalize_qk: bool, config: DeltaRuleConfig
) -> tuple[Array, ...]:
    """The tokens' gradients, and each running sequence's first state's."""
    *batch, kept, dout, dlast = args
    tokens, _, span = _pooled(batch)
    span, origins, live = sequences.cut_into_chunks(span, len(dout), rows)
    wide, pull_back = jax.vjp(lambda x: x.for_chunks(normalize_qk), tokens)
    x, spans = wide.narrowed()._replace(v=dout[None]), jnp.stack(sequences.with_own_states(span), axis=1)
    outputs = {"out": ShapeDtypeStruct(x.v.shape, x.v.dtype), "last": x.state_type(len(spans))}
    back = _scan(
        x, scale, config, _prepared(kept), spans, dlast, reverse=True, states=_kept_types(x, kept)["states"], **outputs
    )
    (gradients,) = pull_back(_gradients(x, scale, kept, back, origins, live.sum(1, dtype=jnp.int32)))
    covered = sequences.places(origins, live, len(dout)) < live.size
    return *(only(covered, dx[0]) for dx in gradients), back["last"]
