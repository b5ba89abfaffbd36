"""FLA's and FlashQLA's gated delta rule."""

import functools
import importlib
import importlib.metadata
import os
from typing import Any

import torch

from benchmarks.peers.serve import serve
from benchmarks.peers.torch_timing import error_ratio, fastest

SIZE = 128
CHECKED_TOKENS = 256
# The distribution, and the module with its functions.
PEERS = {
    "fla": ("fla-core", "fla.ops.gated_delta_rule"),
    "fla_kda": ("fla-core", "fla.ops.kda"),
    "flash_qla": ("flash-qla", "flash_qla"),
}


def _inputs(by_channel: bool, batch: int, tokens: int, key_heads: int, rates: list[float]) -> list[Any]:
    """`rates` has each value head's rate of decay."""
    torch.manual_seed(0)
    normal, heads = lambda *shape: torch.randn(batch, *shape, device="cuda"), len(rates)
    q, k, v = (normal(tokens, count, SIZE).bfloat16() for count in (key_heads, key_heads, heads))
    g = -torch.tensor(rates, device="cuda")[:, None] * torch.nn.functional.softplus(normal(tokens, heads, SIZE))
    g = g if by_channel else g[..., 0].contiguous()
    return [q, k, v, g, normal(tokens, heads).sigmoid(), normal(heads, SIZE, SIZE)]


@torch.no_grad()
def _error(args: list[Any], out: Any) -> float:
    """Of the first outputs, against the definition."""
    q, k, v, g, beta = (x[:, :CHECKED_TOKENS].float() for x in args[:5])
    q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    state, outputs = args[5], []
    for t in range(v.shape[1]):
        state = state * g[:, t].reshape(*state.shape[:2], -1, 1).exp()
        state = state + k[:, t] * (beta[:, t, :, None] * (v[:, t] - (k[:, t] * state).sum(2)))[:, :, None]
        outputs.append((q[:, t] * state).sum(2) * SIZE**-0.5)
    return error_ratio(out[:, :CHECKED_TOKENS], torch.stack(outputs, 1))


def answer(peer: str, mode: str, *sizes: Any, stage: str) -> dict[str, Any]:
    """`mode` is forward, backward or decode. The sizes are those of `_inputs`."""
    os.environ["FLA_FLASH_QLA"] = "0"  # FLA would hand the call to FlashQLA where both are installed.
    distribution, module = PEERS[peer]
    by_channel = peer == "fla_kda"
    name = ("fused_recurrent_" if mode == "decode" else "chunk_") + ("kda" if by_channel else "gated_delta_rule")
    operation = functools.partial(getattr(importlib.import_module(module), name), use_qk_l2norm_in_kernel=True)
    args = [x.requires_grad_(mode == "backward") for x in _inputs(by_channel, *sizes)]
    q, k, v, g, beta, state = args

    def step(state: Any, **layout: bool) -> Any:
        results = operation(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, **layout)
        if mode == "backward":
            torch.autograd.grad(results, args, (v.detach(), state.detach()))
        return results[0]

    steps = {"keys first": functools.partial(step, state)}
    if mode == "decode":
        steps["values first"] = functools.partial(step, state.mT.contiguous(), state_v_first=True)
    with torch.set_grad_enabled(mode == "backward"):
        result = fastest(steps, functools.partial(_error, args), stage, graphed=mode == "decode")
    return {"version": importlib.metadata.version(distribution)} | result


if __name__ == "__main__":
    serve(answer, release=torch.cuda.empty_cache)
