"""Loads Hugging Face checkpoints."""

import contextlib
import importlib.util
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._checkpoints import hf_folder, schemes, selection
from jaxkern._checkpoints.schemes import module
from jaxkern._checkpoints.settings import listing, unaccounted
from jaxkern._common import promotion


@promotion.standard
def load_hf(
    source: str | os.PathLike[str], *, names: selection.Names = None, progress: bool | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Loads a Hugging Face checkpoint onto the default device, one tensor at a time. Needs the `hf` extra.

    Args:
        source: a folder with `config.json` and safetensors files, or a model's name on the hub.
        names: the tensors to load, as the result names them, or a function that picks them by name; all by default.
        progress: whether to show a bar on stderr; by default, from 256 MB on.

    Returns:
        The tensors by name, and `config.json` as a dict. A quantised module becomes one `QuantizedWeight` under
        `NAME.weight`, without its activation scales. Any other tensor is an array of the dtype that it was stored in.

    Raises:
        ValueError: a file is missing or damaged, the quantisation scheme is not supported, or a tensor that `names`
            lists is absent.
    """
    with open_hf(source) as (shards, config):
        scheme = schemes.of(config)
        stored = module.group(shards, quantized=scheme is not None)
        chosen, tensors = selection.choose(stored, names), {}
        shards.show_progress(progress, (part for name in chosen for part in stored[name]))
        for name in chosen:
            parts = {part: shards[part] for part in stored[name]}
            try:
                tensors[name] = jax.block_until_ready(_load(scheme, name, parts))
            except (TypeError, ValueError) as error:
                files = dict.fromkeys(shards.entries[part].path.name for part in parts)
                raise ValueError(f"{' and '.join(files)}: {error}") from None
            del parts  # Or the host would hold two tensors at once.
    return tensors, config


class Shards(Mapping[str, np.ndarray]):
    """A checkpoint's arrays as they are stored. Each look-up reads one from its file, and nothing is kept."""

    def __init__(self, label: str, folder: Path) -> None:
        self.label, self.folder, self.entries = label, folder, hf_folder.entries(folder)
        self._bar: Any = None
        self._awaited: set[str] = set()

    def show_progress(self, progress: bool | None, names: Iterable[str]) -> None:
        """Starts a bar, which is full once these tensors have been read."""
        self._awaited = set(names)
        total = sum(self.entries[name].nbytes for name in self._awaited)
        self._bar = selection.progress_bar(total, self.label, progress)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.entries[name].read()
        if name in self._awaited:
            self._awaited.remove(name)
            self._bar.update(array.nbytes)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


@contextlib.contextmanager
def open_hf(source: str | os.PathLike[str]) -> Iterator[tuple[Shards, dict[str, Any]]]:
    """A checkpoint's arrays, not yet read, and its config. An error in the block is reported as the checkpoint's.

    A model that is built straight from these never holds a matrix twice, as it would if it were stacked or split from
    the result of `load_hf`.
    """
    if not all(map(importlib.util.find_spec, ("safetensors", "huggingface_hub"))):
        raise ImportError("loading a Hugging Face checkpoint needs: pip install safetensors huggingface-hub")
    name = os.fspath(source)
    try:
        folder = hf_folder.locate(source)
        config = hf_folder.config(folder)
        schemes.of(config)  # Refused before any tensor is read.
        with contextlib.closing(Shards(os.path.basename(name.rstrip("/")), folder)) as shards:
            yield shards, config
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from error.__cause__


def _load(scheme: schemes.Scheme | None, name: str, parts: dict[str, np.ndarray]) -> Any:
    if list(parts) != [name]:
        stored = module.Module(name, parts)
        weight = schemes.read(scheme, stored)
        if left := unaccounted(parts.keys() - stored.used.keys(), "", [module.ACTIVATION_SCALES]):
            raise ValueError(f"{listing(sorted(left))} is no part of the scheme that {name!r} is stored in")
        return weight
    array = parts[name]
    if scheme is not None and array.ndim >= 2:
        module.refuse_bare_codes(name, array)
    # JAX would narrow 64-bit values unless x64 is on.
    return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
