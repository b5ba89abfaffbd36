"""Makes the GGUF files in `tests/qwen/data`, with the logits that llama.cpp gives for them.

    pip install gguf && micromamba create -p llama -c conda-forge llama.cpp
    PATH=llama/bin:$PATH python tests/qwen/make_llama_cpp_data.py

Each is a random model that `llama-quantize` has quantised. `logits` is llama.cpp's result for that file, for which it
also rounds activations to 8 bits. `exact` is its result for the same weights, which it has decoded to float32.
The stored cases came from llama.cpp's commit 3c585b3.
"""

import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

DATA = Path(__file__).parent / "data"
HIDDEN, INNER, EXPERTS, HEAD, KEY_HEADS, HEADS, SIZE = 256, 32, 4, 64, 2, 4, 64
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijkl"]
MIXES = {"qwen35": "Q4_K_M", "qwen35moe": "Q3_K_M", "qwen3next": "Q4_0"}
PROMPT = "a jackal hid a cake, Zoë said; 12 did flee!"


def settings(architecture):
    values = {"block_count": 2, "context_length": 256, "embedding_length": HIDDEN, "feed_forward_length": INNER}
    values |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}
    values |= {"attention.key_length": HEAD, "attention.value_length": HEAD, "full_attention_interval": 2}
    values |= {"rope.dimension_count": 32, "rope.freq_base": 100.0, "ssm.conv_kernel": 4, "ssm.state_size": SIZE}
    values |= {"ssm.group_count": KEY_HEADS, "ssm.time_step_rank": HEADS, "ssm.inner_size": HEADS * SIZE}
    if architecture != "qwen35":
        values |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": INNER}
        values["expert_shared_feed_forward_length"] = INNER
    else:
        values |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
    return values | ({} if architecture == "qwen3next" else {"rope.dimension_sections": [6, 5, 5, 0]})


def shapes(architecture):
    values, channels = HEADS * SIZE, (2 * KEY_HEADS + HEADS) * SIZE
    delta = {"attn_qkv": (channels, HIDDEN), "attn_gate": (values, HIDDEN), "ssm_out": (HIDDEN, values)}
    delta |= {"ssm_conv1d": (channels, 4), "ssm_norm": (SIZE,)}
    gates = {"ssm_ba": 2 * HEADS} if architecture == "qwen3next" else {"ssm_beta": HEADS, "ssm_alpha": HEADS}
    delta |= {name: (rows, HIDDEN) for name, rows in gates.items()}
    attention = {"attn_q": (8 * HEAD, HIDDEN), "attn_k": (2 * HEAD, HIDDEN), "attn_v": (2 * HEAD, HIDDEN)}
    attention |= {"attn_output": (HIDDEN, 4 * HEAD), "attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    mlp = {"ffn_gate": (INNER, HIDDEN), "ffn_up": (INNER, HIDDEN), "ffn_down": (HIDDEN, INNER)}
    whole = {"token_embd": (len(TOKENS), HIDDEN), "output_norm": (HIDDEN,)}
    if architecture != "qwen35":
        stacks = {f"{name}_exps": (EXPERTS, *shape) for name, shape in mlp.items()}
        mlp = stacks | {f"{name}_shexp": shape for name, shape in mlp.items()}
        mlp |= {"ffn_gate_inp": (EXPERTS, HIDDEN), "ffn_gate_inp_shexp": (HIDDEN,)}
        whole["output"] = (len(TOKENS), HIDDEN)
    for i, mixer in enumerate((delta, attention)):
        layer = mixer | mlp | {"attn_norm": (HIDDEN,), "post_attention_norm": (HIDDEN,)}
        whole |= {f"blk.{i}.{name}": shape for name, shape in layer.items()}
    return whole


def write(path, architecture):
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in settings(architecture).items():
        adders[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (len(TOKENS) - 259))
    writer.add_eos_token_id(2)
    tensors = {
        f"{name}.weight": rng.uniform(0.5, 1.5, shape) if "norm" in name else rng.normal(0, shape[-1] ** -0.5, shape)
        for name, shape in shapes(architecture).items()
    }
    tensors |= {"blk.0.ssm_a": -rng.uniform(0.02, 0.5, HEADS), "blk.0.ssm_dt.bias": rng.normal(size=HEADS)}
    for name, x in tensors.items():
        writer.add_tensor(name, x.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]


def results(path, scratch):
    output = scratch / f"results of {path.name}"
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    run("llama-results", "-m", path, "-p", PROMPT, "-o", output, "-t", 1, "-c", 256, *exact)
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    return found["tokens"].ravel(), found["logits"].reshape(-1, len(TOKENS))


if __name__ == "__main__":
    for architecture, mix in MIXES.items():
        with tempfile.TemporaryDirectory() as name:
            scratch, packed = Path(name), DATA / f"{architecture}.gguf"
            write(scratch / "dense.gguf", architecture)
            run("llama-quantize", scratch / "dense.gguf", packed, mix, 1)
            run("llama-quantize", "--allow-requantize", packed, scratch / "decoded.gguf", "F32", 1)
            (tokens, logits), (_, exact) = results(packed, scratch), results(scratch / "decoded.gguf", scratch)
            np.savez(DATA / f"{architecture}.gguf.npz", tokens=tokens, logits=logits.astype(np.float16), exact=exact)
