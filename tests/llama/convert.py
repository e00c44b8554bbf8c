"""Downloads a SmolLM2 model by name and writes it as GGUF.

llama.cpp's own converter needs PyTorch, which is many times the size of the model.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

Tensor = NDArray[np.float32]


def download_json(repository: str, name: str) -> Any:
    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Reads a safetensors file: the length of a JSON index, the index, then the data."""
    with path.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        index.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in index.items():
            if entry["dtype"] != "BF16":
                raise SystemExit(f"{name} is {entry['dtype']}; only BF16 is supported")
            file.seek(data_start + entry["data_offsets"][0])
            # NumPy has no bfloat16, which is the upper half of a float32.
            halves = np.zeros((math.prod(entry["shape"]), 2), dtype="<u2")
            halves[:, 1] = np.fromfile(file, dtype="<u2", count=len(halves))
            yield name, halves.view("<f4").reshape(entry["shape"])


def pair_rotary_rows(weights: Tensor, head_size: int) -> Tensor:
    """Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    half = head_size // 2
    order = [
        head + row + side
        for head in range(0, len(weights), head_size)
        for row in range(half)
        for side in (0, half)
    ]
    return weights[order]


def write_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for key, write in {
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "max_position_embeddings": writer.add_context_length,
        "num_attention_heads": writer.add_head_count,
        "num_hidden_layers": writer.add_block_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "vocab_size": writer.add_vocab_size,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
    }.items():
        write(config[key])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def write_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    by_id = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for token in tokenizer["added_tokens"]:
        if token["special"]:
            kinds[token["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) if isinstance(pair, list) else pair for pair in merges])


def convert(repository: str, output: Path) -> None:
    config = download_json(repository, "config.json")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_rope_dimension_count(head_size)
    write_shape(writer, config)
    write_tokenizer(writer, download_json(repository, "tokenizer.json"))

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in read_tensors(Path(hf_hub_download(repository, "model.safetensors"))):
        layer = name.removesuffix(".weight")
        if layer.endswith(("q_proj", "k_proj")):
            weights = pair_rotary_rows(weights, head_size)
        # llama.cpp wants the norms, which are vectors, at full precision.
        stored = weights.astype(np.float32 if weights.ndim == 1 else np.float16)
        writer.add_tensor(f"{names[layer]}.weight", stored)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    convert(arguments.repository, arguments.output)
