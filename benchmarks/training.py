"""Training and scoring beside the stock recipes."""

from benchmarks import questions
from benchmarks.bench import Bench, show, span, stock
from benchmarks.processes import pipeline, python
from benchmarks.questions import PER_IMAGE, VQA_TRAIN, VQA_VAL


def _job(bench: Bench, on_cpu: int, on_gpu: int) -> tuple[int, int, int]:
    """Questions for training and for validation, and pictures."""
    count = bench.questions or (on_gpu if bench.device["gpu"] else on_cpu)
    val = count // 4 + 1
    return count, val, bench.images or min(20_000, int((count + val) / PER_IMAGE) + 1)


def _stock_training(bench: Bench) -> dict[str, float]:
    rates = {"stock": stock("train", "tuned")}
    if bench.device["gpu"]:  # where small batches wait for their kernels' launches
        rates["stock in batches of 512"] = stock("train", "tuned", "--batch-size", 512)
    return rates


def train(bench: Bench) -> None:
    """The second epoch of the default model and settings, on ResNet-50's features."""
    count, val, images = _job(bench, 2_592, VQA_TRAIN)
    where = ("--data", bench.vqa(count, val, images), "--features", bench.store(images))

    def measure() -> dict[str, float]:
        timed = bench.trained(*where, "--run", bench.fresh("run"), "--epochs", 2)
        epoch = timed.result["epochs"][1]
        return _stock_training(bench) | {
            "whole epoch, with validation and checkpoint": count / epoch["seconds"],
            "its steps alone": epoch["questions_per_second"],
            "whole process": 2 * count / timed.seconds,
        }

    title = f"train on {count:,} questions, with {val:,} for validation"
    show(title, bench.repeated(measure), "questions/s", 0)


def startup(bench: Bench) -> None:
    """--help, and from `train` to its first step."""
    count, val, images = _job(bench, 2_592, 2_592)
    where = ("--data", bench.vqa(count, val, images), "--features", bench.store(images))

    def measure() -> dict[str, float]:
        first = bench.trained(*where, "--run", bench.fresh("run"), until="Training")
        return {
            "--help": python("-m", "pipeline", "--help").seconds,
            "import torch": python("-c", "import torch").seconds,
            f"train's first step, {count:,} questions": first.seconds,
        }

    measure()  # any download is not timed
    show("start-up", bench.repeated(measure), "s", 2)


def evaluate(bench: Bench) -> None:
    """`eval` of a run, beside the stock model's forward pass."""
    count, val, images = _job(bench, 2_592, VQA_VAL)
    run, small, large = bench.fresh("run"), bench.vqa(val, 1, images), bench.vqa(1, count, images)
    bench.trained("--data", small, "--features", bench.store(images), "--run", run, "--epochs", 1)

    def measure() -> dict[str, float]:
        start, whole = (pipeline("eval", "--run", run, "--data", d).seconds for d in (small, large))
        rates = {"stock": stock("train", "predict"), "whole process": count / whole}
        return rates | {"after start-up": beyond(count, whole, start)}

    show(f"eval {count:,} questions", bench.repeated(measure), "questions/s", 0)


def beyond(count: int, whole: float, start: float) -> float:
    """The rate without start-up. It is no number where the job is lost in start-up's noise."""
    return count / (whole - start) if whole > 1.2 * start else float("nan")


def finetune(bench: Bench) -> None:
    """ResNet-34's self-attention, beside running the backbone for each question."""
    count, val, images = _job(bench, 1_000, 30_000)
    where = ("--images", bench.photos(images), "--data", bench.vqa(count, val, images))
    network = ("--backbone", "resnet34", "--weights", "random", "--blocks", "3:2,4,6")

    def measure() -> dict[str, float]:
        run = ("--run", bench.fresh("tuned"), "--epochs", 2)
        epoch = bench.trained(*where, *network, *run, command="finetune").result["epochs"][1]
        return {"stock": stock("finetune"), "its steps": epoch["questions_per_second"]}

    show(f"finetune on {count:,} questions", bench.repeated(measure), "questions/s", 0)


def score(bench: Bench) -> None:
    """A file of answers for VQA v2's val, beside only parsing its annotations."""
    count = bench.questions or VQA_VAL
    data = bench.vqa(1, count, int(count / PER_IMAGE) + 1)
    file = str(data / "v2_mscoco_val2014_annotations.json")

    def measure() -> dict[str, float]:
        ours = pipeline("eval", "--data", data, "--results", questions.results(data, "val"))
        load = python("-c", f"import json; json.load(open({file!r}))")
        return {"ours": ours.seconds, "load": load.seconds}

    ours, load = (span(seconds, 2) for seconds in bench.repeated(measure).values())
    print(f"score {count:,} answers: {ours} s; json.load of the annotations: {load} s", flush=True)
