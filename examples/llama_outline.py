"""Writes a safetensors file with the shapes of an 8-billion-parameter Llama, and no weights.

    python examples/llama_outline.py llama.safetensors

The file is sparse: it claims 15 GiB, and on most file systems takes a few kilobytes.
"""

import json
import math
import sys

WIDTH, HIDDEN, KEYS, VOCABULARY, LAYERS = 4096, 14336, 1024, 128256, 32
LAYER = {
    "input_layernorm": [WIDTH],
    "self_attn.q_proj": [WIDTH, WIDTH],
    "self_attn.k_proj": [KEYS, WIDTH],
    "self_attn.v_proj": [KEYS, WIDTH],
    "self_attn.o_proj": [WIDTH, WIDTH],
    "post_attention_layernorm": [WIDTH],
    "mlp.gate_proj": [HIDDEN, WIDTH],
    "mlp.up_proj": [HIDDEN, WIDTH],
    "mlp.down_proj": [WIDTH, HIDDEN],
}
SHAPES = {
    "model.embed_tokens": [VOCABULARY, WIDTH],
    **{f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in LAYER.items()},
    "model.norm": [WIDTH],
    "lm_head": [VOCABULARY, WIDTH],
}

if __name__ == "__main__":
    header, size = {}, 0
    for name, shape in SHAPES.items():
        start, size = size, size + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with open(sys.argv[1], "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
