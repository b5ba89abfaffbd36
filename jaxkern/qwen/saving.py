"""Writes a model as a Hugging Face folder."""

import dataclasses
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxkern import GatedDeltaNetParams, LoraWeight
from jaxkern._common import checks, promotion
from jaxkern.qwen.config import Config
from jaxkern.qwen.model import MLP, Attention, Matrix, Model, MoE, is_dense

type Named = Iterator[tuple[str, np.ndarray]]

SHARD_BYTES = 5 * 10**9
CONFIG, INDEX = "config.json", "model.safetensors.index.json"
# What an earlier model may have left, which a loader would read beside the new weights or in place of them.
_REPLACED = r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(hf_quant|quantize)_config\.json"


@promotion.standard
def save(model: Model, folder: str | os.PathLike[str], *, merge_adapters: bool = False) -> None:
    """Writes `config.json` and safetensors files, which transformers and `load` read. Needs the `hf` extra.

    Quantised matrices are written dense, in the model's dtype. A model already in `folder` is replaced, and other
    files, such as its tokenizer's, stay. If the call is interrupted, the folder holds the old model, or does not load.
    With several processes, all have to call this, and the first writes.

    Args:
        model: the weights, sharded or not.
        folder: made if it is missing.
        merge_adapters: write each `LoraWeight` as `base + b @ a`. Without this, a model that has one is refused.
    """
    is_adapter = lambda node: isinstance(node, LoraWeight)
    nodes = jax.tree.leaves(checks.instance("model", model, Model), is_leaf=is_adapter)
    if not checks.flag("merge_adapters", merge_adapters) and any(map(is_adapter, nodes)):
        raise ValueError("the model has adapters, which this format cannot hold apart; pass merge_adapters=True")
    if jax.process_index() == 0:
        _write(model, Path(folder).expanduser())
    else:
        for _ in to_hf(model):  # Each tensor is gathered from all processes.
            pass
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("jaxkern.qwen.save")


def _write(model: Model, folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} holds a PEFT adapter, which transformers would apply; save to another folder")
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    try:
        _write_shards(to_hf(model), staging)
        config = dataclasses.replace(model.config, tie_word_embeddings=model.head is None).to_dict()
        _write_json(staging / CONFIG, config | {"dtype": model.dtype})
        for path in staging.iterdir():
            shutil.copymode(staging / CONFIG, path)  # safetensors lets only the owner read its files.
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    # Nothing loads without config.json, so it goes first and comes back last. Until then, `staging` keeps the rest.
    (folder / CONFIG).unlink(missing_ok=True)
    for path in [path for path in folder.iterdir() if re.fullmatch(_REPLACED, path.name)]:
        path.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG):
        path.replace(folder / path.name)
    staging.rmdir()


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _write_shards(tensors: Named, folder: Path) -> None:
    """The host holds one shard at a time."""
    try:
        from safetensors.numpy import save_file
    except ImportError as error:
        raise ImportError("saving a model needs: pip install safetensors") from error

    shards, total = [], 0
    for i, shard in enumerate(_shards(tensors)):
        save_file(shard, folder / str(i), metadata={"format": "pt"})
        shards.append(list(shard))
        total += sum(x.nbytes for x in shard.values())
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for i, file in enumerate(files):
        (folder / str(i)).rename(folder / file)
    places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
    _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _shards(tensors: Named) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, x in tensors:
        if shard and size + x.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = np.ascontiguousarray(x), size + x.nbytes
    yield shard


def to_hf(model: Model) -> Named:
    """Every tensor under the name, and in the layout, that transformers gives it."""
    config = model.config

    def dense(w: Matrix) -> np.ndarray:
        w = jax.tree.map(_on_host, w)
        return w if is_dense(w) else np.asarray(w.dequantize().astype(model.dtype))

    yield "model.embed_tokens.weight", dense(model.embedding)
    for i, layer in enumerate(model.layers):
        mixer = _attention if isinstance(layer.mixer, Attention) else _block
        mlp = _mlp("mlp", layer.mlp, dense) if isinstance(layer.mlp, MLP) else _moe(config, layer.mlp, dense)
        norms = {"input_layernorm": layer.mixer.input_norm, "post_attention_layernorm": layer.mlp_norm}
        yield from ((f"model.layers.{i}.{name}", x) for name, x in mixer(config, layer.mixer, dense))
        yield from ((f"model.layers.{i}.{name}", x) for name, x in mlp)
        yield from ((f"model.layers.{i}.{name}.weight", _offset(x)) for name, x in norms.items())
    yield "model.norm.weight", _offset(model.norm)
    if model.head is not None:
        yield "lm_head.weight", dense(model.head)


def _on_host(x: Any) -> np.ndarray:
    is_local = getattr(x, "is_fully_addressable", True)
    return np.asarray(x if is_local else multihost_utils.process_allgather(x, tiled=True))


def _offset(norm: Any) -> np.ndarray:
    return _on_host(norm).astype(np.promote_types(norm.dtype, np.float32)) - 1


def _join(parts: list[np.ndarray], heads: int = 1) -> np.ndarray:
    """The rows of several matrices, head by head."""
    dtype, columns = jax.dtypes.result_type(*parts), parts[0].shape[-1]
    return np.concatenate([x.astype(dtype).reshape(heads, -1, columns) for x in parts], 1).reshape(-1, columns)


def _attention(config: Config, w: Any, dense: Any) -> Named:
    yield "self_attn.q_proj.weight", _join([dense(w.q_proj), dense(w.gate_proj)], config.num_attention_heads)
    for name, matrix in {"k": w.k_proj, "v": w.v_proj, "o": w.out_proj}.items():
        yield f"self_attn.{name}_proj.weight", dense(matrix)
    yield "self_attn.q_norm.weight", _offset(w.q_norm)
    yield "self_attn.k_norm.weight", _offset(w.k_norm)


def _block(config: Config, w: Any, dense: Any) -> Named:
    usual = {field.name: field.default for field in dataclasses.fields(GatedDeltaNetParams)} | {
        "eps": config.rms_norm_eps
    }
    for name, value in usual.items():
        if value is not dataclasses.MISSING and name != "tiled_out" and not np.array_equal(getattr(w, name), value):
            raise ValueError(f"a Gated DeltaNet layer has a {name} of its own, which transformers' Qwen cannot hold")
    heads, (q, k, v, z, b, a) = config.linear_num_key_heads, (dense(getattr(w, f"{part}_proj")) for part in "qkvzba")
    if config.model_type == "qwen3_next":
        inputs = {"qkvz": _join([q, k, v, z], heads), "ba": _join([b, a], heads)}
    else:
        inputs = {"qkv": _join([q, k, v]), "z": z, "b": b, "a": a}
    yield from ((f"linear_attn.in_proj_{name}.weight", x) for name, x in inputs.items())
    taps = [dense(x).reshape(len(x), -1).T for x in (w.q_conv, w.k_conv, w.v_conv)]
    yield "linear_attn.conv1d.weight", _join(taps)[:, None]
    yield "linear_attn.A_log", dense(w.a_log)
    yield "linear_attn.dt_bias", dense(w.dt_bias)
    yield "linear_attn.norm.weight", dense(w.out_norm)
    out = dense(w.out_proj)
    if w.tiled_out:
        out = out.reshape(len(out), -1, heads, config.linear_value_head_dim).swapaxes(1, 2).reshape(out.shape)
    yield "linear_attn.out_proj.weight", out


def _mlp(module: str, w: MLP, dense: Any) -> Named:
    return ((f"{module}.{name}.weight", dense(matrix)) for name, matrix in vars(w).items())


def _moe(config: Config, w: MoE, dense: Any) -> Named:
    yield "mlp.gate.weight", dense(w.router)
    yield "mlp.shared_expert_gate.weight", dense(w.shared_gate)
    yield from _mlp("mlp.shared_expert", w.shared, dense)
    if config.model_type == "qwen3_next":  # As each was published: its experts one by one, and Qwen3.5's stacked.
        for name, stack in vars(w.experts).items():
            yield from ((f"mlp.experts.{e}.{name}.weight", x) for e, x in enumerate(dense(stack)))
    else:
        both = _join([dense(w.experts.gate_proj), dense(w.experts.up_proj)], config.num_experts)
        yield "mlp.experts.gate_up_proj", both.reshape(config.num_experts, -1, config.hidden_size)
        yield "mlp.experts.down_proj", dense(w.experts.down_proj)
