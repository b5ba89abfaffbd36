"""Times FLA's or FlashQLA's gated delta rule as the runner times ours, and prints the result as JSON."""

import argparse
import importlib
import importlib.metadata
import json
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

SIZE = 128
CALLS = 9
CHECKED_TOKENS = 256
# The distribution, and the module with its functions.
PEERS = {"fla": ("fla-core", "fla.ops.gated_delta_rule"), "flash_qla": ("flash-qla", "flash_qla")}


def _inputs(batch: int, tokens: int, key_heads: int, heads: int, decay: int) -> list[Any]:
    torch.manual_seed(0)
    normal = lambda *shape: torch.randn(*shape, device="cuda")
    q, k = (torch.nn.functional.normalize(normal(batch, tokens, key_heads, SIZE), dim=-1).bfloat16() for _ in range(2))
    g, beta = (
        torch.nn.functional.logsigmoid(normal(batch, tokens, heads)) / decay,
        normal(batch, tokens, heads).sigmoid(),
    )
    return [q, k, normal(batch, tokens, heads, SIZE).bfloat16(), g, beta, normal(batch, heads, SIZE, SIZE)]


def _error(out: Any, args: list[Any]) -> float:
    """Of the first outputs, against the definition."""
    q, k, v, g, beta = (x[:, :CHECKED_TOKENS].float() for x in args[:5])
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    state, outputs = args[5], []
    for t in range(v.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        state = state + k[:, t] * (beta[:, t, :, None] * (v[:, t] - (k[:, t] * state).sum(2)))[:, :, None]
        outputs.append((q[:, t] * state).sum(2) * SIZE**-0.5)
    want = torch.stack(outputs, 1)
    return float((out[:, :CHECKED_TOKENS].float() - want).norm() / want.norm())


def _kernel_us(step: Callable[[], Any]) -> float:
    flush, times = torch.ones(64 << 20, device="cuda"), []
    for _ in range(CALLS):
        flush.sum()
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            step()
            torch.cuda.synchronize()
        # Copies and fills are left out, since the runner's own profiler does not see them.
        on_device = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
        times.append(sum(e.device_time_total for e in on_device if not e.name.startswith(("Memcpy", "Memset"))))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("mode", choices=["forward", "backward", "decode"])
    parser.add_argument("sizes", type=int, nargs=5, help="batch, tokens, key heads, value heads, the gates' divisor")
    parser.add_argument("--warm", action="store_true", help="only compile")
    options = parser.parse_args()

    os.environ["FLA_FLASH_QLA"] = "0"  # FLA would hand the call to FlashQLA where both are installed.
    distribution, module = PEERS[options.peer]
    name = "fused_recurrent_gated_delta_rule" if options.mode == "decode" else "chunk_gated_delta_rule"
    operation = getattr(importlib.import_module(module), name)
    args = [x.requires_grad_(options.mode == "backward") for x in _inputs(*options.sizes)]
    q, k, v, g, beta, state = args

    def step() -> Any:
        results = operation(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)
        if options.mode == "backward":
            torch.autograd.grad(results, args, (v.detach(), state.detach()))
        return results[0]

    out = step()
    result = {"version": importlib.metadata.version(distribution)}
    if not options.warm:
        with torch.no_grad():
            error = _error(out, args)
        result |= {"error": error, "us": round(_kernel_us(step), 2)}  # type: ignore[dict-item]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
