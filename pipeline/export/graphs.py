"""A run's own modules as two ONNX graphs: one for a picture, and one for a question about it."""

import contextlib
import copy
import dataclasses
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from pipeline.encoders.encoder import resnet
from pipeline.encoders.interface import Network, library
from pipeline.encoders.pretrained import adapter_of
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.inference.familiarity import distances, picture_vectors, question_distances
from pipeline.inference.predictor import TrainedRun
from pipeline.models.ensemble import Offered
from pipeline.models.grouping import Grouping, Words
from pipeline.models.interface import Batch, Grounds
from pipeline.priors import LikenessPrior, prior_class
from pipeline.runs.folder import Run, SavedModel
from pipeline.runs.weights import backbone_weights
from pipeline.store.coding import Coded, encode
from pipeline.system.tensors import Tensors, under
from pipeline.text.sentences import sentence_network

OPSET = 20
INSTEAD = "Leave --format out, to hand it over as a pack."


def check_exportable(model: TrainedRun) -> None:
    if any(prior_class(spec) is not LikenessPrior for spec in model.specs if spec.text):
        raise PipelineError(
            f"{model.saved.path} uses BLIP, which cannot be written as ONNX. {INSTEAD} Or export a "
            "run of `fit` without --best."
        )


def in_float32(run: SavedModel[Run]) -> SavedModel[Run]:
    """The same weights, in the arithmetic that the graphs have."""
    members = [copy.copy(member) for member in run.members]
    for member in members:
        has = member.manifest
        identity = replace(has.identity, precision="fp32", calibration=None)
        member.manifest = replace(
            has, identity=identity, recipe=replace(has.recipe, precision="fp32")
        )
    return dataclasses.replace(run, members=members)


def write_graphs(model: TrainedRun, folder: Path) -> None:
    """`model` is `in_float32`, on the CPU, and has one encoder of each kind at most."""
    (spec,), frozen, seen = model.specs, model.frozen[0], Tensors()
    if any(member.manifest.model.image for member in model.members):
        pixels = torch.zeros(1, spec.size, spec.size, 3, dtype=torch.uint8)
        seen = _export(_picture(model, spec), {"pixels": pixels}, {}, folder / "picture.onnx")
    # The lengths differ, or the exporter would take them for one.
    asked = {"words": torch.zeros(5).long(), "slots": torch.zeros(1, 3).long()}
    asked["factors"] = torch.ones(len(model.members))
    if frozen.sentences:
        asked["tokens"] = torch.zeros(1, 4).long()
    if frozen.pieces:
        asked["unseen"] = torch.zeros(5, frozen.manifest.word_units)
    if any(member.shape.named for member in model.ensemble.members):
        asked["named"] = torch.zeros(1, 6, 2).long()
    lengths = {"words": 0, "unseen": 0, "slots": 1, "tokens": 1, "named": 1}
    _export(_question(model, spec), asked | seen, lengths, folder / "question.onnx")


def _picture(model: TrainedRun, spec: Extraction) -> Network:
    looking = next(member for member in model.members if member.manifest.model.image)
    tower = _tower(spec, backbone_weights(looking))
    prior = next((frozen.prior for frozen in model.frozen if frozen.prior), None)
    likeness = prior.traceable() if isinstance(prior, LikenessPrior) else None

    def run(pixels: Tensor) -> Tensors:
        codes, ranges = encode(tower.run(pixels), spec.storage)  # rounded as they were in training
        found = {"codes": codes} | ({} if ranges is None else {"ranges": ranges})
        rows = Coded(codes, ranges).decode()
        if likeness:
            found |= zip(("summary", "priors", "places"), likeness.run(rows), strict=False)
        if gaussian := under("picture.", model.familiarity):
            found["far"] = distances(picture_vectors(rows), gaussian) > gaussian["limit"]
        return found

    return Network(nn.ModuleList(part.module for part in (tower, likeness) if part), run)


def _tower(spec: Extraction, weights: Tensors) -> Network:
    if spec.is_cut:
        return Network(network := resnet(spec, weights), network)
    module, run = adapter_of(spec, weights).image_tower()
    mean, spread = torch.tensor([spec.mean, spec.spread]) * 255
    return Network(module, lambda x: run(((x - mean) / spread).permute(0, 3, 1, 2)).rows())


def _question(model: TrainedRun, spec: Extraction) -> Network:
    """What `Examples.batch` does on the host, for one question."""
    sentences = model.frozen[0].sentences
    reader = sentence_network(*sentences.parts()) if sentences else None
    prior = next((frozen.prior for frozen in model.frozen if frozen.prior), None)

    def run(words: Tensor, slots: Tensor, factors: Tensor, **given: Tensor) -> Tensors:
        count, places, first = words.shape[0], torch.arange(words.shape[0]), torch.zeros(1).long()
        pairs = (x.flatten() for x in torch.meshgrid(places, places, indexing="ij"))
        question = Grouping(1, count, torch.zeros_like(places), places)
        read = Words(words, question, Grouping(count, count, *pairs), given.get("unseen"))
        vector = reader.run(given["tokens"]).half().float() if reader else None
        offered, grounds = [], None
        if "places" in given and isinstance(prior, LikenessPrior):
            vectors = prior.state["words"].index_select(0, words).float()
            grounds = Grounds(given["places"], vectors, question, prior.grounded_answers())
        for member, factor in zip(model.ensemble.members, factors.view(-1, 1, 1), strict=True):
            batch = Batch(read, Grouping(1, 1, first, first), None, None, vector)
            batch = batch._replace(grounds=grounds, named=given.get("named"))
            if member.settings.image:
                codes, ranges, K = given["codes"], given.get("ranges"), spec.locations - spec.extra
                summary = Coded(codes[:, -1:], ranges).decode()[:, 0] if spec.extra else None
                batch = batch._replace(features=Coded(codes[:, :K], ranges), summary=summary)
            if member.shape.priors:
                batch = batch._replace(summary=given["summary"], priors=given["priors"])
            offered.append(Offered(batch, None, factor))
        logits = model.ensemble(offered)[0].gather(1, slots)
        known = under("question.", model.familiarity)
        distance = question_distances((words == 0).float().mean(0, keepdim=True), vector, known)
        far = given.get("far", torch.tensor([False])), distance > known.get("limit", torch.inf)
        chances = model.ensemble.probabilities(logits)
        return {"logits": logits, "probabilities": chances, "unfamiliar": torch.cat(far)}

    return Network(nn.ModuleList([model.ensemble, *([reader.module] if reader else [])]), run)


class _Traced(nn.Module):
    def __init__(self, module: nn.Module, run: Callable[..., Tensors], names: list[str]) -> None:
        super().__init__()
        self.module, self.run, self.names = module, run, names

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return list(self.run(**dict(zip(self.names, inputs, strict=True))).values())


def _export(network: Network, example: Tensors, lengths: dict[str, int], path: Path) -> Tensors:
    """`lengths` has the axis along which an input may vary. Returns the example's outputs."""
    traced = _Traced(*network, list(example)).eval().requires_grad_(False)
    varying = [
        {lengths[name]: torch.export.Dim.DYNAMIC} if name in lengths else {} for name in example
    ]
    outputs = network.run(**example)
    with library("onnxscript"), contextlib.redirect_stderr(io.StringIO()):
        try:
            program: Any = torch.onnx.export(
                traced,
                ([*example.values()],),
                input_names=list(example),
                output_names=list(outputs),
                dynamic_shapes=(varying,),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            raise PipelineError(
                f"torch cannot write this model's {path.stem} side as ONNX ({cause}). {INSTEAD}"
            ) from error
    _tidy(program.model)
    program.save(path)

    return outputs


def _tidy(model: Any) -> None:
    """Drop the exporter's notes, which hold this machine's paths, and halve what loses nothing."""
    import onnx_ir as ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    for wide in list(graph.initializers.values()):
        values = wide.const_value.numpy()
        may_fit = values.dtype == "float32" and values.size > 1 << 10 and abs(values).max() < 6e4
        if may_fit and ((half := values.astype("float16")) == values).all():
            stored = ir.val(f"{wide.name}.half", const_value=ir.tensor(half))
            cast = ir.node("Cast", [stored], {"to": int(ir.DataType.FLOAT)})
            graph.register_initializer(stored)
            graph.insert_before(graph[0], cast)
            ir.convenience.replace_all_uses_with(wide, cast.outputs[0])
            del graph.initializers[wide.name]
