"""The products of a layer of experts by `torch._grouped_mm`, on rows that are sorted beforehand."""

from typing import Any

import torch

from benchmarks.peers.serve import serve
from benchmarks.peers.torch_timing import error_ratio, fastest


def answer(sizes: list[int], inner: int, hidden: int, stage: str) -> dict[str, Any]:
    """Gate and up are one product."""
    if stage == "compile":
        return {"version": torch.__version__}
    torch.manual_seed(0)
    normal = lambda *shape: torch.randn(*shape, device="cuda", dtype=torch.bfloat16)
    shapes, ends = ((2 * inner, hidden), (hidden, inner)), torch.tensor(sizes, device="cuda").cumsum(0).int()
    operands = [(normal(sum(sizes), k), normal(len(sizes), n, k).mT * k**-0.5) for n, k in shapes]
    first = next(expert for expert, size in enumerate(sizes) if size)

    def error(results: list[Any]) -> float:
        pairs, rows = zip(results, operands, strict=True), sizes[first]
        return max(error_ratio(y[:rows], x[:rows].float() @ w[first].float()) for y, (x, w) in pairs)

    step = lambda: [torch._grouped_mm(x, w, ends) for x, w in operands]
    return fastest({"products": step}, error, stage, graphed=False)


if __name__ == "__main__":
    serve(answer, release=torch.cuda.empty_cache)
