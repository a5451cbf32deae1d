"""The files of a run that never change. Each follows from its settings, data and store."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from pipeline.data import provenance
from pipeline.data.examples import Questions, cache_folders
from pipeline.data.frozen import Sentences
from pipeline.data.splits import Splits
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.inference import familiarity
from pipeline.models.catalogue import model_class
from pipeline.priors import prior_class
from pipeline.priors.grounding import Lexicon
from pipeline.runs.folder import (
    BACKBONE,
    FAMILIARITY,
    PIECES,
    PRIOR,
    RESTORE,
    SENTENCES,
    TEXT,
    TRAINED_ON,
    VOCABULARY,
    WORD_VECTORS,
    Run,
    is_part,
    is_run,
)
from pipeline.settings import ModelSettings, Recipe
from pipeline.system.console import say
from pipeline.system.files import link_or_copy, write_json
from pipeline.system.hashes import json_hash
from pipeline.system.tensors import Tensors, load_tensors, quick_hash, save_tensors
from pipeline.text.sentences import load_sentence_encoder
from pipeline.text.vocabulary import Vocabulary
from pipeline.text.word_vectors import Vectors, initial_vectors

LARGE_BYTES = 40 << 20  # such a file is a hard link to a like one, where there is one
NEIGHBOURS = 8
SHARED = (VOCABULARY, WORD_VECTORS, SENTENCES, BACKBONE, TEXT, PRIOR)
FACTS = (
    *("vocabulary_hash", "word_units", "sentence_units", "summary_units"),
    *("priors", "ground_units", "reads_named"),
)


class FixedFiles:
    def __init__(
        self, path: Path, model: ModelSettings, recipe: Recipe, splits: Splits, device: torch.device
    ) -> None:
        self._path, self._model, self._recipe, self._device = path, model, recipe, device
        self._splits, self._training, self._store = splits, splits.learnt, splits.store
        self._folders, self._inputs = (
            cache_folders(splits.store, path),
            model_class(model.model).inputs,
        )
        self._grounds = {"grounds", "sentences"} <= {*self._inputs}

    def write(self, resnet: Tensors | None, like: Path | None = None) -> dict[str, Any]:
        """Return what run.json records about them. `like` is a fellow member, with the same."""
        self._write_trained_on()
        if like is not None and is_run(like):
            for name in SHARED:
                if (like / name).exists():
                    link_or_copy(like / name, self._path / name)
            return {name: getattr(Run(like).manifest, name) for name in FACTS}
        facts = self._write_vocabulary() | self._write_vectors()
        facts["reads_named"] = "named" in self._inputs
        if not is_part(self._path):
            self._write_familiarity()
        if self._model.image:
            self._write_backbone(resnet)
        return facts | (self._write_prior() if self._model.prior else {})

    def mend(self, run: Run, resnet: Tensors | None) -> None:
        manifest = run.manifest
        self._grounds = bool(manifest.ground_units)
        writers: dict[str, tuple[object, Callable[[], object]]] = {
            VOCABULARY: (True, self._write_vocabulary),
            WORD_VECTORS: (True, self._write_vectors),
            PIECES: (manifest.has_pieces, self._write_vectors),
            SENTENCES: (manifest.sentence_units, self._write_vectors),
            TRAINED_ON: (True, self._write_trained_on),
            BACKBONE: (manifest.backbone_hash, lambda: self._write_backbone(resnet)),
            TEXT: (manifest.priors, self._write_prior),
            PRIOR: (manifest.priors, self._write_prior),
            FAMILIARITY: (not is_part(run.path), self._write_familiarity),
        }
        for name, (expected, write) in writers.items():
            if expected and not _is_sound(run, name):
                if name != FAMILIARITY or run.has(name):  # earlier releases wrote none
                    say(f"{run.path / name} is missing or damaged, and is made again.")
                write()
                if not _is_sound(run, name):
                    raise PipelineError(f"{run.path / name} cannot be made as it was. {RESTORE}")

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self._training.table, self._recipe.answers)

    def _write_vocabulary(self) -> dict[str, Any]:
        described = {"words": self._vocabulary.words, "answers": self._vocabulary.answers}
        write_json(self._path / VOCABULARY, described)
        return {"vocabulary_hash": json_hash(described)}

    def _write_vectors(self) -> dict[str, Any]:
        vocabulary = self._vocabulary
        if by_sentence := "sentences" in self._inputs:
            config, weights = load_sentence_encoder(self._model.sentence_encoder)
            self._share(SENTENCES, weights, note := json.dumps(config))
            answers = Sentences(weights, note, self._device)(vocabulary.answers, self._folders)
            vectors = Vectors(torch.zeros(len(vocabulary.words), 1), answers.float(), None)
        else:
            vectors = initial_vectors(vocabulary, self._recipe.word_vectors, self._recipe.seed)
        if vectors.pieces is not None:
            save_tensors(self._path / PIECES, vectors.pieces.tensors)
        save_tensors(
            self._path / WORD_VECTORS, {"vectors": vectors.words, "answers": vectors.answers}
        )
        return {
            "word_units": vectors.words.shape[1],
            "has_pieces": vectors.pieces is not None,
            "sentence_units": vectors.answers.shape[1] * by_sentence,
            "summary_units": self._store.identity.channels * bool(self._store.identity.extra),
        }

    def _write_trained_on(self) -> None:
        own, val = self._splits.training, self._splits.division.parts and self._splits.val
        seen = provenance.record(own.table, own.images, val.images if val else None)
        save_tensors(self._path / TRAINED_ON, seen)

    def _write_familiarity(self) -> None:
        encoder, sentences = familiarity.encoder_of(self._store.identity, self._model), None
        if "sentences" in self._inputs:
            sentences = Sentences(
                *load_tensors(self._path / SENTENCES, RESTORE, True), self._device
            )
        familiarity.learn(
            self._path, self._training, self._store, encoder, self._vocabulary, sentences
        )

    def _write_backbone(self, resnet: Tensors | None) -> None:
        if weights := resnet or self._store.weights():
            self._share(BACKBONE, weights)

    def _write_prior(self) -> dict[str, Any]:
        spec, weights, state = self._store.identity, self._store.text_weights(), Tensors()
        assert isinstance(spec, Extraction)
        self._share(TEXT, weights)
        prior = prior_class(spec)(
            spec, lambda: (self._store.weights(), weights), state, self._device
        )
        asked = Questions(self._training.table, self._training.images, self._store)
        vocabulary, lexicon = self._vocabulary, None
        if self._grounds:
            sentences = Sentences(
                *load_tensors(self._path / SENTENCES, RESTORE, True), self._device
            )
            read = partial(sentences, folders=self._folders)
            lexicon = Lexicon(vocabulary.words[1:], vocabulary.common(self._training.table), read)
        units = prior.fit(vocabulary.answers, asked, self._folders, lexicon)
        save_tensors(self._path / PRIOR, state)
        ground_units = state["words"].shape[1] if "words" in state else 0
        return {"priors": prior.trust, "summary_units": units, "ground_units": ground_units}

    def _share(self, name: str, tensors: Tensors, note: str = "") -> None:
        """A large encoder takes the disk once, for its store and all the runs beside this one."""
        if sum(tensor.nbytes for tensor in tensors.values()) >= LARGE_BYTES:
            near = [*self._path.parent.glob(f"*/{name}")][:NEIGHBOURS]
            near += [*self._path.parent.parent.glob(f"*/*/{name}")][:NEIGHBOURS]
            wanted = quick_hash(tensors, note)
            for file in [*([self._store.local / name] if self._store.local else []), *near]:
                with suppress(PipelineError):
                    if quick_hash(*load_tensors(file, "", mapped=True)) == wanted:
                        return link_or_copy(file, self._path / name)
        return save_tensors(self._path / name, tensors, note)


def _is_sound(run: Run, name: str) -> bool:
    with suppress(PipelineError):
        return bool(run.vocabulary() if name == VOCABULARY else run.tensors(name))
    return False
