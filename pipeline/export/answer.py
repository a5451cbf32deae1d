"""Answer a question about a picture, with ONNX Runtime and the files beside this one.

  python answer.py photo.jpg "What color is the bus?"
  python answer.py --batch samples/inputs.jsonl

From Python: Model().ask("photo.jpg", "What color is the bus?")
"""

import argparse
import csv
import json
import os
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from pipeline.inference.replies import reply
from pipeline.pictures.images import BadImageError, pixels_of
from pipeline.questions.answers import answer_class
from pipeline.questions.named import named_in, spellings_of
from pipeline.questions.tokens import question_problem, tokenize

KINDS = ("picture", "question")
REMEMBERED_PICTURES = 8
KEYS = ("image", "question", "choices", "top", "min_confidence", "factors")
LINE = '{"image": "a.jpg", "question": "Which?", "choices": ["left", "right"]}'


class Model:
    """`ask` raises ValueError for a picture, question or choice that cannot be used."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        here = Path(folder)
        self.about = json.loads((here / "model.json").read_bytes())
        self._graphs = {path.stem: _session(path) for path in here.glob("*.onnx")}
        self._tokenizers = {path.stem: _tokenizer(path) for path in here.glob("tokenizers/*.json")}
        self._pieces = np.load(here / "pieces.npy") if "pieces" in self._tokenizers else None
        self._words = {word: at for at, word in enumerate(self.about["words"])}
        answers = reversed([*enumerate(self.about["answers"])])
        self._answers = {answer_class(answer): at for at, answer in answers}
        self._spellings = spellings_of(self.about["answers"])
        self._look = lru_cache(REMEMBERED_PICTURES)(self._encode)

    def ask(
        self,
        image: str | Path | bytes,
        question: str,
        choices: Sequence[str] | None = None,
        top: int = 5,
        min_confidence: float = 0.0,
        factors: Sequence[float] = (),
    ) -> dict[str, Any]:
        """`image` is a file's path or its bytes. The result is that of `pipeline ask --json`.

        `factors` multiply the members' weights, to score a picture that some were trained on.
        """
        calibrated = self.about["calibrated"]
        if top < 1 or not 0 <= min_confidence <= calibrated:
            raise ValueError(
                "`top` is at least 1, and the least confidence is from 0 to 1."
                if calibrated or top < 1
                else "This model was not calibrated, so it takes no least confidence."
            )
        names, slots = self._offered(() if choices is None else choices)
        read, unknown_words = self._read(question.strip())
        weights = np.array(factors or [1] * self.about["members"], np.float32)
        read |= {"slots": slots, "factors": weights}
        found = self._run("question", read | self._picture(image))
        chances = found["probabilities"][0].tolist()
        ranked = np.argsort(-found["logits"][0], kind="stable")[:top].tolist()
        unfamiliar = [kind for kind, far in zip(KINDS, found["unfamiliar"], strict=True) if far]
        answers = [{"answer": names[at], "probability": chances[at]} for at in ranked]
        return reply(answers, calibrated, unknown_words, (), unfamiliar, min_confidence)

    def _picture(self, image: str | Path | bytes) -> dict[str, Any]:
        try:
            return self._look(image if isinstance(image, bytes) else Path(image).read_bytes())
        except (OSError, BadImageError) as error:
            lacking = isinstance(error.__cause__, ImportError)
            cause = "reading it needs the rest of requirements.txt" if lacking else error
            name = "given" if isinstance(image, bytes) else image
            raise ValueError(f"Cannot use the image {name}: {cause}.") from error

    def _encode(self, content: bytes) -> dict[str, Any]:
        pixels = pixels_of(content, SimpleNamespace(**self.about["pixels"]))
        return self._run("picture", {"pixels": pixels[None]}) if "picture" in self._graphs else {}

    def _read(self, question: str) -> tuple[dict[str, Any], list[str]]:
        """The graph's inputs, and the words that the model reads as nothing."""
        if problem := question_problem(question):
            raise ValueError(f"Cannot ask '{question[:60]}': {problem}.")
        question.encode()  # refuses half a character
        words = tokenize(question)
        read: dict[str, Any] = {"words": np.array([self._words.get(w, 0) for w in words], np.int64)}
        read["named"] = np.array([named_in(words, self._spellings) or [(0, 0)]], np.int64)
        unknown = set(words) - self._words.keys()
        if sentences := self._tokenizers.get("sentences"):
            text = self.about["prompt"] + question.replace("_", " ")
            read["tokens"] = np.array([sentences.encode(text).ids or [0]], np.int64)
        if self._pieces is not None:  # a new word is the mean of its pieces
            read["unseen"] = np.zeros((len(words), self._pieces.shape[1]), np.float32)
            speller = self._tokenizers["pieces"]
            for word in sorted(unknown):
                spelt = speller.encode(word, add_special_tokens=False).ids
                if spelt and speller.token_to_id("[UNK]") not in spelt:
                    read["unseen"][np.equal(words, word)] = self._pieces[spelt].mean(0, np.float32)
                    unknown.remove(word)
        return read, [] if sentences else sorted(unknown)

    def _offered(self, choices: Sequence[str]) -> tuple[list[str], Any]:
        """The answers to rank, and their numbers."""
        if isinstance(choices, str):
            raise ValueError("Give the choices as a list.")
        spellings: dict[str, str] = {}
        for choice in filter(None, (str(one).strip() for one in choices if one is not None)):
            spellings.setdefault(answer_class(choice), choice)
        if new := [f"'{text}'" for key, text in spellings.items() if key not in self._answers]:
            raise ValueError(
                f"This model scores only its training answers as choices, and not {', '.join(new)}."
                " model.json lists them."
            )
        names = list(spellings.values()) or self.about["answers"]
        numbers = [self._answers[key] for key in spellings] or range(len(names))
        return names, np.array([numbers], np.int64)

    def _run(self, name: str, inputs: dict[str, Any]) -> dict[str, Any]:
        graph = self._graphs[name]
        values = graph.run(None, {one.name: inputs[one.name] for one in graph.get_inputs()})
        return {one.name: value for one, value in zip(graph.get_outputs(), values, strict=True)}


def _tokenizer(path: Path) -> Any:
    """From tokenizers 1.0 on, only a compiled one encodes. transformers keeps `pack` on 0.23."""
    found = Tokenizer.from_str(path.read_text("utf-8"))
    return found.compile() if hasattr(found, "compile") else found


def _session(path: Path) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when ONNX Runtime starts
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Windows has telemetry of its own
    options = onnxruntime.SessionOptions()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def _batch(model: Model, file: Path, **defaults: Any) -> bool:
    """Print one line for each of the file's. Return whether any failed."""
    failed = False
    with file.open(encoding="utf-8-sig") as lines:
        for number, line in ((n, line) for n, line in enumerate(lines, 1) if line.strip()):
            try:
                given = json.loads(line)  # it may also have an id, or the right answer
                asked = defaults | {key: given[key] for key in KEYS if given.get(key) is not None}
                found = model.ask(**asked | {"image": file.parent / asked["image"]})
            except json.JSONDecodeError, KeyError, TypeError, AttributeError:
                found = {"error": f"Line {number} is not JSON such as {LINE}."}
            except ValueError as error:
                found = {"error": str(error)}
            failed |= "error" in found
            print(json.dumps(found), flush=True)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("image", nargs="?")
    parser.add_argument("question", nargs="?")
    parser.add_argument("--choices", action="append", default=[], metavar="A,B,C")
    parser.add_argument("--top", type=int, default=5, help="how many answers to give")
    parser.add_argument("--min-confidence", type=float, default=0.0, help="from 0 to 1")
    parser.add_argument("--batch", type=Path, help="JSON lines, each with an image and a question")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)  # it always is
    given = parser.parse_args()
    if not (given.image is None if given.batch else given.question is not None):
        parser.error("give a picture and a question, or --batch FILE")
    choices = [text for row in csv.reader(given.choices, skipinitialspace=True) for text in row]
    if len({answer_class(text) for text in choices if text.strip()}) == 1:
        parser.error("give two or more choices, with commas between them")
    options = {"choices": choices, "top": given.top, "min_confidence": given.min_confidence}
    try:
        if given.batch:
            sys.exit(_batch(Model(), given.batch, **options))
        print(json.dumps(Model().ask(given.image, given.question, **options)))
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
