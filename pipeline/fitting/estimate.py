"""What `fit` will download, and how much time and disk it should take."""

import time
from collections.abc import Collection, Mapping
from functools import cache, partial

import torch
from torch import nn

from pipeline.data.pictures import Folders
from pipeline.encoders.accelerate import Accelerated
from pipeline.encoders.checkpoint import WEIGHTS
from pipeline.encoders.defaults import DEFAULT_SOURCES
from pipeline.encoders.spec import Extraction
from pipeline.extraction.plan import made_with
from pipeline.fitting.processes import affordable
from pipeline.fitting.stores import Encoding
from pipeline.pictures.sources import file_stamp
from pipeline.priors import prior_class
from pipeline.settings import Asked
from pipeline.store.folder import open_folder
from pipeline.store.layout import row_bytes
from pipeline.system.cache import IDLE_BYTES
from pipeline.system.console import counted, human_bytes, say
from pipeline.system.prefetch import on_each_core
from pipeline.text.sentences import sentence_checkpoint

TRAINING_EFFICIENCY = 0.35  # the share of the probe's rate that training reaches
# GFLOP: in all members' epochs; by the sentence encoder.
TRAINED_QUESTION, READ_QUESTION = 0.45, 0.5
# Seconds of one core. Steps have many small operations, which no faster product helps.
START, TRAINING_START, QUESTION_STEPS, DECODED_BYTE = 16.0, 8.0, 4e-3, 2.5e-8
PROBE_TOKENS, PROBE_WIDTH, PROBE_SECONDS = 196, 768, 0.4
SENTENCE_BYTES = 1000


def announce(
    wanted: Collection[Encoding],
    pictures: Folders,
    questions: int,
    asked: Asked,
    seeds: int,
    folds: int,
    device: torch.device,
) -> None:
    sentences, fits, disk = asked.model.sentence_encoder, seeds + folds, 0
    downloads, count, cores = {}, len(pictures.files), torch.get_num_threads()
    peak = _gflops(device, None)
    seconds = questions * READ_QUESTION / peak
    for encoding in wanted:
        spec = made_with(open_folder(next(encoding.paths())))
        if (lacking := count - encoding.stored()) > 0:
            cost = encoding.cost()
            downloads[encoding.weights or DEFAULT_SOURCES[encoding.family]] = cost.download
            texts = 8 * questions**0.5  # about so many common words and answers
            work = lacking * cost.picture + questions * cost.question + texts * cost.text
            precision = cost.precision(device, spec.precision if spec else encoding.precision)
            seconds += work / _gflops(device, precision)
            seconds += START + DECODED_BYTE * _bytes_of(pictures) * lacking / count / cores
            spec = cost.spec
        if spec and not spec.is_cut:  # `extract` says what a ResNet's features take
            disk += _disk(spec, min(asked.recipe.answers, questions), count, questions, folds)
    downloads[sentences] = sentence_checkpoint(sentences).download_bytes(WEIGHTS)
    # Small sets take more epochs, and large ones fewer.
    trained = min(max(questions, 3_000), 20_000 + questions / 2)
    steps = TRAINING_START + QUESTION_STEPS * trained / min(cores, 1 + affordable(questions, count))
    steps += TRAINED_QUESTION * trained / (TRAINING_EFFICIENCY * peak)
    seconds += steps * fits * len(wanted)
    say(
        f"Fitting {counted(questions, 'question')} and {counted(count, 'picture')} on {device}. "
        f"{_downloads(downloads)} It should take about {_duration(seconds)}, downloads aside. If "
        "it is stopped, the same command continues."
    )
    if disk:
        say(f"Features and caches take up to {human_bytes(disk)} of disk, beside the weights.")


def _disk(spec: Extraction, answers: int, pictures: int, questions: int, folds: int) -> int:
    """As if it had a text side, which a spec does not show until the weights are here."""
    disk = pictures * row_bytes(spec) + questions * SENTENCE_BYTES
    cached = partial(prior_class(spec).cached_bytes, spec, answers)
    each = cached(pictures, 0)  # a fold has a vocabulary of its own
    return disk + cached(pictures, questions) + min(folds * each, each + max(each, IDLE_BYTES))


def _bytes_of(pictures: Folders) -> int:
    stamps = map(file_stamp, {source.path for source in pictures.files.values()})
    return sum(int(stamp.partition(":")[0]) for stamp in stamps if stamp)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{round(seconds, -1):.0f} seconds"
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{seconds / 60:.0f} minutes"


def _downloads(sizes: Mapping[str, int]) -> str:
    named = [f"{name} ({human_bytes(size)})" for name, size in sizes.items() if size]
    return f"To download, once: {', '.join(named)}." if named else "There is nothing to download."


@cache
def _gflops(device: torch.device, precision: str | None) -> float:
    """Of a transformer's MLP, run as an encoder's are: what int8 gains depends on the processor."""
    width, x = PROBE_WIDTH, torch.ones(PROBE_TOKENS, 1)
    # The first layer with an activation is never in int8.
    start = nn.Linear(1, 1), nn.GELU(), nn.Linear(1, width), nn.LayerNorm(width)
    layers = nn.Sequential(
        *start, nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    )
    network, x = Accelerated(layers, layers, (x[:2],), device, precision), x.to(device)

    def rate(_: int) -> float:
        seconds = list[float]()
        while len(seconds) < 2 or sum(seconds[1:]) < PROBE_SECONDS:
            began = time.perf_counter()
            float(network(x)[0, 0])
            seconds.append(time.perf_counter() - began)
        return 16 * width**2 * len(x) / 1e9 / min(seconds)

    cores = torch.get_num_threads() if device.type == "cpu" else 1
    return sum(on_each_core(rate, range(cores), cores, device))
