"""python -m benchmarks.standin FOLDER: a SigLIP without layers, whose features cost nothing."""

import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SIZE, PATCH = 28, 4


def save(folder: Path) -> None:
    torch.manual_seed(0)
    letters = {letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    text = {"num_hidden_layers": 0, "vocab_size": len(letters), "max_position_embeddings": 32}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    vision = {"num_hidden_layers": 0, "image_size": SIZE, "patch_size": PATCH}
    config = transformers.SiglipConfig(text_config=text, vision_config=vision)
    transformers.SiglipModel(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    save(Path(sys.argv[1]))
