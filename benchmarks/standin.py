"""python -m benchmarks.standin FOLDER: encoders without layers, whose features cost little."""

import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

# With these, a picture's cached prior is nine tenths of the size of a real one.
SIZE, PATCH, WIDTH = 28, 4, 192
SENTENCE_WIDTH = 384  # MiniLM's


def save(folder: Path) -> None:
    torch.manual_seed(0)
    letters = {letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    small = {"num_hidden_layers": 0, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    text = small | {"vocab_size": len(letters), "max_position_embeddings": 128}
    config = transformers.SiglipConfig(
        text_config=text | {"bos_token_id": 0, "eos_token_id": 0},
        vision_config=small | {"image_size": SIZE, "patch_size": PATCH},
    )
    sentences = transformers.BertConfig(**text | {"hidden_size": SENTENCE_WIDTH})
    networks = {
        "siglip": transformers.SiglipModel(config),
        "sentences": transformers.BertModel(sentences),
    }
    for name, network in networks.items():
        network.save_pretrained(folder / name)
        tokenizer.save(str(folder / name / "tokenizer.json"))


if __name__ == "__main__":
    save(Path(sys.argv[1]))
