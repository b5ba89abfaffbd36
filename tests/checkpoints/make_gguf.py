"""Has llama.cpp quantise and split a small random model, and decode it: `python make_gguf.py PREFIX`.

`PREFIX` has llama.cpp's `bin` and `lib`. The files in data/gguf come from build 9222, as conda-forge packages it.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

DATA = Path(__file__).parent / "data/gguf"
PACKED = "Q2_K Q3_K Q4_K Q5_K Q6_K Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL IQ4_XS MXFP4 NVFP4"
TYPES = [*PACKED.split(), "IQ3_S", "TQ2_0", "F16", "BF16"]  # Layer i's matrix has type i.
ROWS, COLUMNS = 2, 256


def write_floats(path):
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(len(TYPES))
    writer.add_context_length(8)
    writer.add_embedding_length(COLUMNS)
    writer.add_feed_forward_length(ROWS)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_token_list(["a", "é", "日本"])
    for layer, kind in enumerate(TYPES):
        writer.add_tensor(f"blk.{layer}.ffn_up.weight", rng.standard_normal((ROWS, COLUMNS), np.float32))
        if kind == "NVFP4":
            writer.add_tensor(f"blk.{layer}.ffn_up.scale", np.float32([0.37]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decode(ggml, tensor):
    kind = tensor.tensor_type.name
    if kind == "F32":
        return tensor.data
    function = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}.get(kind)
    values = np.empty((ROWS, COLUMNS), np.float32)
    getattr(ggml, function or f"dequantize_row_{kind.lower().replace('_k', '_K')}")(
        tensor.data.ctypes, values.ctypes, ctypes.c_int64(values.size)
    )
    return values


if __name__ == "__main__":
    prefix = Path(sys.argv[1])
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        floats, whole = Path(folder, "floats.gguf"), Path(folder, "whole.gguf")
        write_floats(floats)
        types = [word for i, kind in enumerate(TYPES) for word in ("--tensor-type", rf"blk\.{i}\.={kind}")]
        subprocess.run([prefix / "bin/llama-quantize", *types, floats, whole, "Q8_0", "1"], check=True)
        # Seven to a part put NVFP4's scale and its weight in different ones.
        split = [prefix / "bin/llama-gguf-split", "--split-max-tensors", "7", whole, DATA / "model"]
        subprocess.run(split, check=True)
        ggml = ctypes.CDLL(prefix / "lib/libggml-base.so")
        np.savez_compressed(DATA / "values.npz", **{t.name: decode(ggml, t) for t in gguf.GGUFReader(whole).tensors})
