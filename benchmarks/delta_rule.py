"""The gated delta rule at the shapes of Qwen3.5's layers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxkern
from benchmarks import noise
from benchmarks.case import Case, Script, Table
from benchmarks.peers import delta_rule_jla, delta_rule_xla
from jaxkern._common.accuracy import limit

SIZE = 128
SHAPES = [(1, 32768, 16, 32), (1, 8192, 16, 32), (8, 4096, 16, 16), (1, 32768, 2, 8)]  # B, T, Hk, Hv
DECODE_BATCHES = [64, 256]
DECAYS = {
    "mixed": (1e-3, 1.6),
    "slow": (2**-12, 2**-12),
    "by channel": (1e-3, 1.6),
}  # The rates of the first head and the last.
PREFILL, DRAFTS, DRAFT = 8064, 32, 4
DOCUMENTS = [3000, 100, 1500, 700, 2000, 892]

_INPUTS = (
    "Rows are batch × tokens, key heads/value heads. K = V = 128, bfloat16, `normalize_qk=True`, with a state in and "
    "out. Gates are `−rate·softplus(N(0,1))`. Mixed rates rise geometrically from 0.001 to 1.6 over the heads, so that "
    "some heads forget at once and some hardly at all. Slow ones are all 1/4096, where no history can be dropped. "
    "XLA is the chunked form in plain JAX, in `benchmarks/peers/`."
)
TABLES = {
    "forward": Table("Gated delta rule: forward", _INPUTS, chart=True),
    "backward": Table(
        "Gated delta rule: forward and backward",
        "The same inputs, with gradients for q, k, v, g, beta and the state, from cotangents on both results.",
        chart=True,
    ),
    "documents": Table(
        "Gated delta rule: gradients of a ragged call",
        f"Sequences of {', '.join(map(str, DOCUMENTS))} tokens at 16/32 heads, with backward.",
    ),
    "decode": Table(
        "Gated delta rule: decode",
        "One token for each sequence, with 16/32 heads of 128, in place in shuffled slots of a donated pool. "
        "FLA updates a batch of states that is not a pool, in the faster of its two layouts.",
    ),
    "ragged": Table(
        "Gated delta rule: a mixed step",
        f"One ragged call with {PREFILL:,} tokens of prefill and {DRAFTS} drafts of {DRAFT}, at 16/32 heads.",
    ),
}


gated_delta_rule = functools.partial(jaxkern.gated_delta_rule, normalize_qk=True)
ragged_gated_delta_rule = functools.partial(jaxkern.ragged_gated_delta_rule, normalize_qk=True)


def inputs(
    batch: int,
    tokens: int,
    key_heads: int,
    heads: int,
    decay: str = "mixed",
    sizes: tuple[int, int] = (SIZE, SIZE),
    dtype: str = "bfloat16",
) -> tuple[Array, ...]:
    """q, k, v, g, beta and the state. `sizes` is K and V."""
    seeds = iter(range(6))
    normal = lambda *shape: noise.normal(next(seeds), batch, *shape)
    q, k = (normal(tokens, key_heads, sizes[0]).astype(dtype) for _ in range(2))
    v = normal(tokens, heads, sizes[1]).astype(dtype)
    rates = np.geomspace(*DECAYS[decay], heads, dtype=np.float32)
    rates = np.repeat(rates[:, None], sizes[0], axis=1) if decay == "by channel" else rates
    g = jax.nn.softplus(normal(tokens, *rates.shape)) * -rates
    return q, k, v, g, jax.nn.sigmoid(normal(tokens, heads)), normal(heads, *sizes)


def _with_cotangents(*sizes: Any) -> tuple[Array, ...]:
    args = inputs(*sizes)
    return *args, args[2][:, ::-1], -args[5]


def _float32(*args: Array) -> tuple[Array, Array]:
    """The XLA form, which the tests hold to the definition within 2e-5."""
    return gated_delta_rule(*(x.astype(jnp.float32) for x in args), implementation="xla")


def with_backward(f: Callable[..., tuple[Array, Array]]) -> Callable[..., tuple]:
    def run(*args: Array) -> tuple:
        (out, state), pull_back = jax.vjp(f, *args[:6])
        return out, state, pull_back((args[6].astype(out.dtype), args[7]))

    return run


def calls(mode: str, *sizes: Any) -> dict[str, Any]:
    """The fields of a case that say what it runs, "forward" or "backward", on the `inputs` of these sizes."""
    backward = mode == "backward"
    return {
        "inputs": functools.partial(_with_cotangents if backward else inputs, *sizes),
        "run": with_backward(gated_delta_rule) if backward else gated_delta_rule,
        "expected": with_backward(_float32) if backward else _float32,
        "limit": limit(jnp.bfloat16, gradient=backward),
    }


def _decode_inputs(batch: int, dtype: str) -> tuple[Array, ...]:
    *tokens, pool = inputs(batch, 1, 16, 32)
    slots = np.random.default_rng(1).permutation(batch).astype(np.int32)
    return *(x[:, 0] for x in tokens), pool.astype(dtype), jnp.arange(batch + 1), jnp.asarray(slots)


def _decoded(*args: Array) -> tuple[Array, Array]:
    *tokens, pool, _, slots = args
    out, states = _float32(*(x[:, None] for x in tokens), pool[slots])
    return out[:, 0], pool.astype(states.dtype).at[slots].set(states)


def _mixed_inputs() -> tuple[Array, ...]:
    """The prefill has slot 0, the drafts the next slots, and the states after their tokens the rest."""
    drafted = DRAFTS * DRAFT
    tokens, pool = inputs(1, PREFILL + drafted, 16, 32)[:5], inputs(1 + DRAFTS + drafted, 1, 16, 32)[5]
    offsets, saves = np.r_[0, PREFILL : PREFILL + drafted + 1 : DRAFT], np.r_[[-1] * PREFILL, 1 + DRAFTS : len(pool)]
    return *(x[0] for x in tokens), pool, jnp.asarray(offsets), jnp.arange(1 + DRAFTS), jnp.asarray(saves)


def _mixed_step(save: bool, *args: Array) -> tuple[Array, Array]:
    return ragged_gated_delta_rule(*args[:8], save_slots=args[8] if save else None)


def _mixed_exact(save: bool, *args: Array) -> tuple[Array, Array]:
    tokens, pool = args[:5], args[5]
    prefill, first = _float32(*(x[None, :PREFILL] for x in tokens), pool[:1])

    def step(states: Array, token: list[Array]) -> tuple[Array, tuple[Array, Array]]:
        out, states = _float32(*(x[:, None] for x in token), states)
        return states, (out[:, 0], states)

    drafts = [x[PREFILL:].reshape(DRAFTS, DRAFT, *x.shape[1:]).swapaxes(0, 1) for x in tokens]
    last, each = jax.lax.scan(step, pool[1 : 1 + DRAFTS], drafts)
    out, saved = (jax.lax.collapse(x.swapaxes(0, 1), 0, 2) for x in each)
    return jnp.concatenate([prefill[0], out]), jnp.concatenate([first, last, saved if save else pool[1 + DRAFTS :]])


def _document_inputs() -> tuple[Array, ...]:
    tokens = [x[0] for x in inputs(1, sum(DOCUMENTS), 16, 32)[:5]]
    return *tokens, tokens[2][::-1], jnp.asarray(np.cumsum([0, *DOCUMENTS]))


def _document_gradients(ragged: bool, exact: bool, *args: Array) -> tuple:
    """Every sequence starts from zero, so that both calls compute the same."""
    *tokens, dout, offsets = args
    slots = jnp.arange(len(DOCUMENTS))

    def run(*tokens: Array) -> Array:
        if ragged:
            batch = *tokens, jnp.zeros((len(slots), 32, SIZE, SIZE)), offsets, slots
            return ragged_gated_delta_rule(*batch)[0]
        ids = (jnp.arange(len(dout))[:, None] >= offsets).sum(1)
        return gated_delta_rule(*tokens, segment_ids=ids, implementation="xla" if exact else None)[0]

    out, pull_back = jax.vjp(run, *(x.astype(jnp.float32) if exact else x for x in tokens))
    return out, pull_back(dout.astype(out.dtype))


def _jla(mode: str) -> dict[str, Callable[..., Any]]:
    run = delta_rule_jla.with_normalized_qk
    return {delta_rule_jla.NAME: run if mode == "forward" else with_backward(run)} if delta_rule_jla.INSTALLED else {}


def _torch(peer: str, mode: str, batch: int, tokens: int, key_heads: int, heads: int) -> Script:
    args = peer, mode, batch, tokens, key_heads, np.geomspace(*DECAYS["mixed"], heads).tolist()
    return Script(peer.removesuffix("_kda"), "benchmarks.peers.delta_rule_torch", args, group=mode)


def _case(mode: str, shape: tuple[int, ...], decay: str = "mixed", **fields: Any) -> Case:
    name = "delta_rule/{}x{}_{}_{}/{}/{}".format(*shape, mode, decay.replace(" ", "_"))
    return Case(name, TABLES[mode], "{} × {}, {}/{}, {}".format(*shape, decay), **calls(mode, *shape, decay), **fields)


def _beside_peers(mode: str, shape: tuple[int, ...], decay: str = "mixed", more: dict | None = None) -> Case:
    fla = _torch("fla_kda" if decay == "by channel" else "fla", mode, *shape)
    return _case(mode, shape, decay, peers={"FLA": fla} | _jla(mode) | (more or {}))


def _decode_case(batch: int, dtype: str, **fields: Any) -> Case:
    narrow, state_bytes = dtype != "float32", SIZE * SIZE * jnp.dtype(dtype).itemsize
    return Case(
        name=f"delta_rule/decode_{batch}{f'_{dtype}' * narrow}",
        table=TABLES["decode"],
        label=f"batch {batch}{f', {dtype} pool' * narrow}",
        inputs=functools.partial(_decode_inputs, batch, dtype),
        run=functools.partial(ragged_gated_delta_rule, max_seqlen=1),
        expected=_decoded,
        limit=limit(jnp.bfloat16),
        donate={5: 1},
        bytes=batch * (32 * (2 * state_bytes + 2 * SIZE * 2 + 2 * 4) + 16 * 2 * SIZE * 2),
        **fields,
    )


def cases() -> Iterator[Case]:
    for mode in ("forward", "backward"):
        xla = delta_rule_xla.with_normalized_qk
        more = {
            "FlashQLA": _torch("flash_qla", mode, *SHAPES[0]),
            "XLA": xla if mode == "forward" else with_backward(xla),
        }
        yield _beside_peers(mode, SHAPES[0], more=more)
        yield _case(mode, SHAPES[0], "slow")
        yield _beside_peers(mode, SHAPES[1])
        yield from (_case(mode, shape, peers=_jla(mode)) for shape in SHAPES[2:])
    yield _beside_peers("forward", (8, 4096, 16, 32))
    for batch in DECODE_BATCHES:
        yield _decode_case(batch, "float32", peers={"FLA": _torch("fla", "decode", batch, 1, 16, 32)})
    yield _decode_case(DECODE_BATCHES[0], "bfloat16")
    for save in (False, True):
        yield Case(
            name=f"delta_rule/mixed_step{'_saving' * save}",
            table=TABLES["ragged"],
            label="with `save_slots` for the drafts" if save else "final states only",
            inputs=_mixed_inputs,
            run=functools.partial(_mixed_step, save),
            expected=functools.partial(_mixed_exact, save),
            limit=limit(jnp.bfloat16),
            donate={5: 1},
        )
    for mode in ("forward", "backward"):
        yield _beside_peers(mode, (4, 4096, 16, 16), "by channel")
    for ragged in (False, True):
        yield Case(
            name=f"delta_rule/documents_{'ragged' if ragged else 'packed'}",
            table=TABLES["documents"],
            label="in a pool" if ragged else "as packed documents",
            inputs=_document_inputs,
            run=functools.partial(_document_gradients, ragged, False),
            expected=functools.partial(_document_gradients, False, True),
            limit=limit(jnp.bfloat16, gradient=True),
        )
