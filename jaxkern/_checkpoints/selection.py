"""The `names` and `progress` arguments that the file loaders share."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from jaxkern._common import checks

type Names = Iterable[str] | Callable[[str], bool] | None

_PROGRESS_BYTES = 256 << 20


def choose(available: Collection[str], names: Names) -> list[str]:
    """The names that were asked for, in the order of `available`."""
    if names is None or callable(names):
        return [name for name in available if names is None or names(name)]
    wanted = dict.fromkeys([names] if isinstance(names, str) else names)
    if missing := [name for name in wanted if name not in available]:
        raise ValueError(f"it has no tensor called {', '.join(map(repr, missing))}")
    return [name for name in available if name in wanted]


def progress_bar(total: int, label: str, progress: bool | None) -> Any:
    """A tqdm bar over `total` bytes. By default it shows from 256 MB on."""
    import tqdm  # Both gguf and huggingface-hub depend on it.

    shown = total >= _PROGRESS_BYTES if progress is None else checks.flag("progress", progress)
    return tqdm.tqdm(total=total, desc=label, unit="B", unit_scale=True, disable=not shown)
