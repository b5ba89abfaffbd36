"""Loads GGUF models. The `gguf` package knows the types' sizes, and decodes those that do not stay packed."""

import collections
import importlib.util
import math
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern._checkpoints import gguf_header, gguf_parts, selection
from jaxkern._checkpoints.gguf_header import Header, Tensor
from jaxkern._common import checks, promotion
from jaxkern._weights.weight import GGUF_TYPES, QuantizedWeight

_ALWAYS_PACKED = ("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_PLAIN = _FLOATS | {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


@promotion.standard
def load_gguf(
    path: str | os.PathLike[str],
    *,
    names: selection.Names = None,
    keep_packed: bool = False,
    dense_dtype: DTypeLike = jnp.float32,
    progress: bool | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Loads a GGUF model's tensors onto the default device, one at a time. Needs the `gguf` extra.

    Args:
        path: the file. The first part of a split model stands for all of them, and a later part loads alone.
        names: the tensors to load, or a function that picks them by name; all by default.
        keep_packed: whether every type that has a packed form stays packed, or only Q3_K to Q6_K and Q8_0.
        dense_dtype: what the other quantised types are decoded to, with one warning.
        progress: whether to show a bar on stderr; by default, from 256 MB on.

    Returns:
        The tensors by name, each a `QuantizedWeight` or an array, with matrices as `[..., out, in]`; and the metadata
        by key, as Python numbers, strings and lists. `NAME.weight` has been multiplied by any `NAME.scale`, which is
        then left out.

    Raises:
        ValueError: a file is not GGUF, is truncated or damaged, a part is missing, or a tensor that `names` lists is
            absent.
    """
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("load_gguf needs the gguf package: pip install gguf")
    checks.float_dtype("dense_dtype", jnp.dtype(dense_dtype))
    packed = GGUF_TYPES if checks.flag("keep_packed", keep_packed) else _ALWAYS_PACKED
    file, tensors = Path(os.fsdecode(path)), {}
    try:
        header = gguf_header.read(file)
        chosen, scales = _choose(file, header, names)
        decoded = [t for t in chosen if t.kind.name not in _PLAIN and not _stays_packed(t, packed)]
        for tensor in decoded:  # Before the long part.
            _check_decodable(tensor)
        with selection.progress_bar(sum(tensor.nbytes for tensor in chosen), file.name, progress) as bar:
            for tensor in chosen:
                loaded = _load(tensor, scales.get(tensor.name), packed, dense_dtype)
                tensors[tensor.name] = jax.block_until_ready(loaded)
                bar.update(tensor.nbytes)
    except ValueError as error:
        raise ValueError(f"cannot load {os.fsdecode(path)}: {error}") from None
    if decoded:
        hint = ". Pass keep_packed=True to save memory" * any(_stays_packed(t, GGUF_TYPES) for t in decoded)
        warnings.warn(f"{file}: decoded to dense {jnp.dtype(dense_dtype)}: {_listing(decoded)}{hint}", stacklevel=2)
    return tensors, header.metadata


def _choose(path: Path, header: Header, names: selection.Names) -> tuple[list[Tensor], dict[str, np.ndarray]]:
    """The tensors to return, and by their names the numbers that multiply them."""
    alone, lacking = gguf_parts.position(header)[0] > 0, None
    try:  # Even for a later part: a tensor's scale may be in the next one.
        whole = gguf_parts.all_tensors(path, header)
    except ValueError as error:
        if not alone:
            raise
        whole, lacking = header.tensors, error
    offered = header.tensors if alone else whole
    chosen, scales, applied = dict.fromkeys(selection.choose(offered, names)), {}, set()
    for name, tensor in whole.items():
        scale = whole.get(name.removesuffix("weight") + "scale") if name.endswith(".weight") else None
        if scale is None:
            if lacking and name in chosen and tensor.kind.name == "NVFP4":
                raise ValueError(f"the scale of tensor {name!r} may be in another part, but {lacking}")
        # A weight in another part gets its scale when that part is loaded.
        elif (name in chosen or name not in offered) and (factors := _factors(tensor, scale)) is not None:
            scales[name] = factors
            applied.add(scale.name)
    return [whole[name] for name in chosen if name not in applied], scales


def _factors(tensor: Tensor, scale: Tensor) -> np.ndarray | None:
    """The scale as one number, or one for each matrix. None if it is a parameter that only shares the name."""
    leading = tensor.shape[:-2]
    if scale.kind.name not in _FLOATS or (math.prod(scale.shape) != 1 and scale.shape != leading):
        if tensor.kind.name in _PLAIN:
            return None
        each = f", or one for each matrix, {list(leading)}" * bool(leading)
        found = f"tensor {scale.name!r} is {scale.kind.name} of shape {scale.shape}"
        raise ValueError(f"{found}; to scale {tensor.name!r} it should be one float{each}")
    factors = _values(scale).astype(np.float32)
    if not np.isfinite(factors).all():
        raise ValueError(f"it is damaged: tensor {scale.name!r} is not finite")
    return factors.reshape(() if factors.size == 1 else leading)


def _stays_packed(tensor: Tensor, packed: Collection[str]) -> bool:
    return tensor.kind.name in packed and len(tensor.shape) >= 2 and tensor.nbytes > 0


def _check_decodable(tensor: Tensor) -> None:
    import gguf

    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[tensor.kind][1], np.uint8), tensor.kind)
    except NotImplementedError:
        cause = f"tensor {tensor.name!r} has type {tensor.kind.name}, which the gguf package cannot decode"
        raise ValueError(cause) from None


def _rows(tensor: Tensor) -> np.ndarray:
    return tensor.read().reshape(*tensor.shape[:-1], -1)


def _values(tensor: Tensor) -> np.ndarray:
    import gguf

    if tensor.kind.name in _PLAIN:
        return tensor.read().view(jnp.dtype(_PLAIN[tensor.kind.name])).reshape(tensor.shape)
    return gguf.dequantize(_rows(tensor), tensor.kind) if tensor.nbytes else np.zeros(tensor.shape, np.float32)


def _load(tensor: Tensor, scale: np.ndarray | None, packed: Collection[str], dense_dtype: DTypeLike) -> Any:
    if _stays_packed(tensor, packed):
        return QuantizedWeight.from_gguf(_rows(tensor), tensor.kind.name, scale=scale)
    values = _values(tensor)
    if scale is not None:
        values = values.astype(np.float32, copy=False) * (scale[..., None, None] if scale.ndim else scale)
    if scale is not None or tensor.kind.name not in _PLAIN:
        return jnp.asarray(values.astype(dense_dtype, copy=False))
    # JAX would narrow 64-bit values unless x64 is on.
    return jnp.asarray(values) if jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype else values


def _listing(tensors: list[Tensor]) -> str:
    by_type = collections.defaultdict(list)
    for tensor in tensors:
        by_type[tensor.kind.name].append(repr(tensor.name))
    return "; ".join(f"{kind} ({', '.join(names)})" for kind, names in by_type.items())
