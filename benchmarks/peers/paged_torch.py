"""FlashInfer's and cuDNN's paged attention, on shuffled pages of `[page, Hkv, D]`. Planning is not timed."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.peers.serve import serve
from benchmarks.peers.torch_timing import error_ratio, fastest

WORKSPACE_BYTES = 512 << 20
Steps = dict[str, Callable[[], Any]]


def _int32(values: Any) -> Any:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _workspace(size: int = WORKSPACE_BYTES) -> Any:
    return torch.zeros(size, dtype=torch.uint8, device="cuda")


@functools.cache
def _build_less(library: Any) -> None:
    """FlashInfer would spend minutes on kernels for unpaged keys and for masks that are not timed."""
    whole = library.prefill.gen_batch_prefill_module

    def trimmed(backend: str, *args: Any) -> Any:
        spec, unused = whole(backend, *args), ["ragged", "mask_2", "mask_3"] + ["mask_1"] * (backend == "fa2")
        spec.sources = [source for source in spec.sources if not any(word in source.name for word in unused)]
        spec.extra_ldflags = [*(spec.extra_ldflags or []), "-Wl,-z,lazy"]
        return spec

    library.prefill.gen_batch_prefill_module = trimmed


def _flashinfer(library: Any, q: Any, k: Any, v: Any, table: Any) -> tuple[str, Steps]:
    """Its FlashAttention-3 kernels for prefill; its FlashAttention-2 and XQA ones for decode."""
    _build_less(library)
    (batch, q_len, heads, dim), (_, page, kv_heads, _), pages = q.shape, k.shape, table.shape[1]
    rows, bounds = q.flatten(0, 1), _int32(range(batch + 1))
    plan = bounds * pages, table.flatten(), _int32([page] * batch), heads, kv_heads, dim, page
    if q_len > 1:
        prefill = library.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "NHD", backend="fa3")
        prefill.plan(bounds * q_len, *plan, causal=True, q_data_type=q.dtype)
        return library.__version__, {"fa3": lambda: prefill.run(rows, (k, v))}
    decode = library.BatchDecodeWithPagedKVCacheWrapper(_workspace(), "NHD", use_tensor_cores=True, backend="fa2")
    decode.plan(*plan, q_data_type=q.dtype)
    xqa = rows, (k, v), _workspace(), table, _int32([pages * page] * batch).view(torch.uint32), pages * page
    return library.__version__, {
        "fa2": lambda: decode.run(rows, (k, v)),
        "xqa": lambda: library.decode.xqa_batch_decode_with_kv_cache(*xqa, bmm1_scale=dim**-0.5),
    }


def _cudnn(library: Any, q: Any, k: Any, v: Any, table: Any) -> tuple[str, Steps]:
    (batch, q_len, _, dim), kv_len, out = q.shape, table.shape[1] * k.shape[1], torch.empty_like(q)
    handle, types = library.create_handle(), library.data_type
    graph = library.pygraph(
        io_data_type=types.BFLOAT16, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, handle=handle
    )
    arrays = {name: x.transpose(1, 2) for name, x in {"q": q, "k": k, "v": v}.items()}
    for name, x in {"q": q_len, "kv": kv_len}.items():
        arrays[f"seq_len_{name}"] = _int32([x] * batch).view(batch, 1, 1, 1)
    arrays |= {f"paged_attention_{name}_table": table.view(batch, 1, -1, 1) for name in "kv"}
    nodes = {name: graph.tensor_like(x) for name, x in arrays.items()}
    result, _ = graph.sdpa(
        **nodes,
        paged_attention_max_seq_len_kv=kv_len,
        use_padding_mask=True,
        use_causal_mask_bottom_right=q_len > 1,
        generate_stats=False,
        attn_scale=dim**-0.5,
    )
    result.set_output(True).set_dim(list(arrays["q"].shape)).set_stride(list(arrays["q"].stride()))
    graph.build([library.heur_mode.A, library.heur_mode.FALLBACK])
    bound = {nodes[name]: x for name, x in arrays.items()} | {result: out.transpose(1, 2)}
    workspace = _workspace(graph.get_workspace_size() + 1)

    def step() -> Any:
        library.set_stream(handle, torch.cuda.current_stream().cuda_stream)  # A capture has a stream of its own.
        graph.execute(bound, workspace, handle=handle)
        return out

    return library.backend_version_string(), {"sdpa": step}


def answer(package: str, shape: list[int], page: int, stage: str) -> dict[str, Any]:
    batch, q_len, kv_len, heads, kv_heads, dim = shape
    torch.manual_seed(0)
    normal = lambda *size: torch.randn(*size, dtype=torch.bfloat16, device="cuda")
    q, (k, v) = normal(batch, q_len, heads, dim), normal(2, batch * kv_len // page, page, kv_heads, dim)
    table = torch.randperm(len(k), dtype=torch.int32, device="cuda").view(batch, -1)

    keys, values = (x[table[-1]].flatten(0, 1).transpose(0, 1).float() for x in (k, v))
    last = (q[-1, -1].float().view(kv_heads, -1, dim) @ keys.mT * dim**-0.5).softmax(-1) @ values
    version, steps = {"flashinfer": _flashinfer, "cudnn": _cudnn}[package](
        importlib.import_module(package), q, k, v, table
    )
    error = lambda out: error_ratio(out.view(-1, *last.shape)[-1], last)
    return {"version": version} | fastest(steps, error, stage, graphed=True)


if __name__ == "__main__":
    serve(answer, release=torch.cuda.empty_cache)
