"""`report`: one page about a run, with further runs compared with it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.data.options import DataOptions
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.inference.api import PathLike, addresses
from pipeline.inference.disputes import disputed_labels
from pipeline.inference.evaluation import Answered, Evaluation
from pipeline.inference.labels import with_changes_noted
from pipeline.inference.predictor import TrainedRun
from pipeline.inference.unstored import answer_alike, answer_split, seed_scores
from pipeline.priors import prior_class
from pipeline.questions.answer_map import AnswerMap
from pipeline.questions.formats.memory import saved_rows
from pipeline.report import analysis, baselines, confidence, words
from pipeline.report.gallery import gallery
from pipeline.report.page import is_earlier_report, render
from pipeline.runs.folder import Run, SavedModel, open_run
from pipeline.runs.record import read_record
from pipeline.scoring.breakdown import Groups, groups_by
from pipeline.system.console import doing, say, silenced
from pipeline.system.devices import borrowed, claim_device
from pipeline.system.outputs import check_output, writing
from pipeline.system.places import DEFAULT_RUN
from pipeline.training.baseline import question_only

SUBJECT = "a report"


def report(
    runs: PathLike | Sequence[PathLike] = (),
    *,
    split: str | None = None,
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
    answer_keys: str | None = None,
    splits: str | Mapping[str, Any] | None = None,
    answer_map: PathLike | Mapping[str, str] | None = None,
    features: PathLike | Sequence[PathLike] | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    by: str | Sequence[str] | None = None,
    output: PathLike | None = None,
    skip_missing: bool = False,
    skip_baseline: bool = False,
    trust_code: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Write the page, and return what `--json` prints. All answer the first run's questions."""
    first, *others = opened = [open_run(Path(path)) for path in addresses(runs) or [DEFAULT_RUN]]
    _checked_path(opened, output)
    # A run that learnt merged spellings must not lose to one that did not, nor the other way round.
    merged = answer_map or AnswerMap.joined(run.first.manifest.answer_map for run in opened)
    stores, has_encoder = addresses(features), isinstance(first.first.manifest.identity, Extraction)
    with saved_rows(data, columns, pictures=not images) as rows, borrowed():
        chosen = claim_device(device)
        options = DataOptions(rows.data, columns, skip_missing, answer_keys, splits, merged)
        folders = addresses(images or rows.pictures) if has_encoder else []
        done = answer_split(
            first.path, split, options, folders, stores, chosen, trust_code, by, others
        )
        if not done.split.answered:
            raise PipelineError(
                f"'{done.split.name}' has no answers, so there is nothing to report. Choose "
                "another --split, or answer its questions with `pipeline eval`."
            )
        groups = groups_by(done.data, done.split, by)
        theirs = [answer_alike(TrainedRun(run, chosen, trust_code), done, stores) for run in others]
        baseline, why_none = None, "It was left out with --skip-baseline."
        try:
            baseline = None if skip_baseline else _question_only(done)
        except (PipelineError, OSError) as error:
            why_none = f"It could not be trained: {error}"
            say(f"The report has no question-only model to compare with. {why_none}")
        return write_report([done, *theirs], baseline, output, groups, why_none)


@doing("Writing the report")
def write_report(
    evaluations: Sequence[Answered],
    baseline: Answered | None,
    output: PathLike | None = None,
    groups: Groups | None = None,
    why_no_baseline: str = "",
) -> dict[str, Any]:
    """All have answered the same questions. `baseline` is the question-only model."""
    done, *_ = evaluations = [*map(with_changes_noted, evaluations)]
    path = _checked_path([each.run for each in evaluations], output)
    result = {
        "report": str(path),
        **analysis.summary(done, groups),
        **baselines.figures(done, baseline),
        **seed_scores(done, done.rule),
        "cross_validation": read_record(done.run.path).folds,
        **disputed_labels(done),
        "calibrated": done.model.calibrated,
        "calibration_error": confidence.calibration_error(done.confidence, done.scores),
        "coverage": confidence.coverage(done.confidence, done.scores),
        "runs": analysis.compare(evaluations, groups),
        "warnings": [warning for each in evaluations for warning in each.warnings],
    }
    has_blip = any(prior_class(m.manifest.identity).question_share for m in done.run.members)
    result["advice"] = words.advice(result["gain"], bool(done.run.question_only), has_blip)
    result |= words.methods(result, done)
    confusions = analysis.confusions(done)
    page = render(result, evaluations, confusions, gallery(done, confusions), why_no_baseline)
    with writing(path, SUBJECT) as partial:
        partial.write_bytes(page.encode(errors="replace"))
    return result


def _checked_path(runs: Sequence[SavedModel[Run]], output: PathLike | None) -> Path:
    usual = runs[0].path / ("report.html" if len(runs) == 1 else "comparison.html")
    path = Path(output) if output else usual
    if output or not is_earlier_report(path):
        check_output(path, SUBJECT)
    if path.suffix.lower() not in (".html", ".htm"):
        raise PipelineError(
            f"A report is a page, so end --output in .html, unlike {path.name}. The page offers "
            "each of its tables as CSV."
        )
    return path


def _question_only(done: Answered) -> Answered | None:
    if not done.run.first.manifest.model.image:
        return None
    store = done.stores[0] if isinstance(done, Evaluation) else None
    with suppress(PipelineError):  # the store that is scored need not hold the training pictures
        store = done.run.first.open_store()
    run = open_run(question_only(done.run, done.model.device, store))
    with silenced(keep_progress=True):
        return answer_alike(TrainedRun(run, done.model.device), done)
