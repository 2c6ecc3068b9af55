"""Convert SmolLM2 from safetensors to an F16 GGUF, without torch: to_gguf.py FOLDER OUT.gguf"""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np


def describe_model(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def describe_tokenizer(writer, tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)


def add_tensors(writer, config, raw):
    start = 8 + struct.unpack("<Q", raw[:8])[0]
    index = json.loads(raw[8:start])
    index.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, entry in index.items():
        assert entry["dtype"] == "BF16"
        first, last = entry["data_offsets"]
        halves = np.frombuffer(raw, "<u2", (last - first) // 2, start + first)
        tensor = (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])
        if heads := rotated.get(name.split(".")[-2]):  # llama.cpp interleaves the rotary halves.
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        tensor = tensor.astype("<f2") if tensor.ndim == 2 else tensor
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(sys.argv[2], "llama")
    describe_model(writer, config)
    describe_tokenizer(writer, json.loads((folder / "tokenizer.json").read_bytes()))
    add_tensors(writer, config, (folder / "model.safetensors").read_bytes())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
