"""What `fit` refuses before any long work, and what an existing run of it remembers."""

from pathlib import Path

from pipeline.data.pictures import Folders
from pipeline.data.splits import Splits
from pipeline.encoders.defaults import BLIP, SIGLIP
from pipeline.errors import MissingPicturesError, PipelineError, differences
from pipeline.fitting.candidates import GLIMPSES, PARTS, SEEDS, seed_of
from pipeline.questions.dataset import DataSet
from pipeline.report.api import SUBJECT as REPORT
from pipeline.report.page import is_earlier_report
from pipeline.runs.folder import CANDIDATES, MANIFEST, Run, is_run, read_manifest
from pipeline.runs.manifest import Blend, Division
from pipeline.settings import Asked, AttentionSettings
from pipeline.system.console import silenced
from pipeline.system.outputs import check_output
from pipeline.training import start
from pipeline.training.baseline import QUESTION_ONLY, blind
from pipeline.training.defaults import Facts, resolve
from pipeline.training.folds import fold_path


def check_request(path: Path, asked: Asked) -> None:
    fixed = {"model", "image", GLIMPSES, *AttentionSettings.__struct_fields__}
    if own := sorted(asked.given.keys() & fixed):
        raise PipelineError(f"`fit` chooses {own[0]} itself. To set it, use `pipeline train`.")
    resolve(asked | Asked({"model": "light"}), Facts(1, knows_text=True))
    if not is_earlier_report(page := path / "report.html"):
        check_output(page, REPORT, "--run")


def count_questions(
    path: Path, asked: Asked, data: DataSet, pictures: Folders, skip: bool, folds: int | None
) -> int:
    """Those for training and for val. Whatever would stop the making of a split is raised here."""

    def splits_in(run: Path, fold: int, count: int) -> Splits:
        division = start.division_for(
            run / CANDIDATES / QUESTION_ONLY, Division("content", fold, count, skip)
        )
        splits = Splits(data, pictures, asked.recipe.splits, division)
        if splits.validation is None:
            raise PipelineError(
                "`fit` chooses by questions that it did not train on, and there are none. It needs "
                "questions on two pictures or more, and val must not be among the `splits`."
            )
        return splits

    try:
        with silenced():
            whole = splits_in(path, 0, 0)
            count = sum(
                len(part.split) for part in filter(None, (whole.training, whole.validation))
            )
            if folds is not None:
                splits_in(fold_path(path, 1), 1, folds)
    except MissingPicturesError as error:
        error.mend = "Give --images once for each of their folders"
        raise
    return count


def earlier_candidates(path: Path, asked: Asked) -> dict[str, Run]:
    """One candidate for each encoder that the run has. Empty for a new run."""
    if is_run(path) and not isinstance(read_manifest(path), Blend):
        raise PipelineError(f"{path} is a run of `pipeline train`. Choose another --run.")
    names = sorted(file.parent.name for file in (path / CANDIDATES).glob(f"*/{MANIFEST}"))
    names.sort(
        key=lambda name: not name.startswith(QUESTION_ONLY)
    )  # any other also holds the encoder
    found = {BLIP if n.startswith(BLIP) else SIGLIP: Run(path / CANDIDATES / n) for n in names}
    for run in found.values():
        _check_settings(path, run, asked)
    return found


def has_blip(path: Path, earlier: dict[str, Run]) -> bool:
    """Whether the run keeps BLIP unasked. Not if adding it to a finished run was given up."""
    blend = read_manifest(path) if is_run(path) else None
    if not isinstance(blend, Blend):
        return BLIP in earlier
    blended = any(Path(name).name.startswith(BLIP) for name in blend.stamps or blend.members)
    if blended and BLIP not in earlier:
        raise PipelineError(
            f"{path} was fitted with BLIP, and has lost those candidates. Add the --best or "
            "--blip-weights that it had, or choose another --run."
        )
    return BLIP in earlier and (blended or not blend.stamps)


def _check_settings(path: Path, candidate: Run, asked: Asked) -> None:
    has, seed = candidate.manifest.recipe.seed, asked.recipe.seed
    if has not in (seed_of(seed, number) for number in range(PARTS)):
        raise start.other_settings(path, differences({"seed": has // SEEDS}, {"seed": seed}))
    own = Asked({"model": "light", "seed": has})
    if candidate.path.name.startswith(QUESTION_ONLY):
        wanted = blind(asked | own)
    else:
        wanted = asked | own | Asked({"glimpses": candidate.manifest.model.glimpses})
    if changed := start.changed_settings(candidate, wanted, None):
        raise start.other_settings(path, changed)
