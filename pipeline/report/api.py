"""`report`: one page about a run, with further runs compared with it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.inference.api import PathLike, addresses
from pipeline.inference.evaluation import Evaluation, evaluate_on, evaluate_run, stores_for
from pipeline.inference.predictor import TrainedRun
from pipeline.questions.formats.memory import saved_rows
from pipeline.report import analysis, baselines, confidence
from pipeline.report.gallery import gallery
from pipeline.report.page import is_earlier_report, render
from pipeline.runs.folder import Run, SavedModel, open_run
from pipeline.system.console import say, silenced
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
    features: PathLike | Sequence[PathLike] | None = None,
    images: PathLike | None = None,
    output: PathLike | None = None,
    skip_missing: bool = False,
    skip_baseline: bool = False,
    trust_code: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Write the page, and return what `--json` prints."""
    opened = [open_run(Path(path)) for path in addresses(runs) or [DEFAULT_RUN]]
    _checked_path(opened, output)
    if images is not None and not Path(images).exists():
        raise PipelineError(f"There is no {images}. Give --images the folder of the pictures.")
    stores, options = addresses(features), (columns, skip_missing, trust_code, answer_keys)
    with saved_rows(data, columns, pictures=not images) as rows, borrowed():
        chosen = claim_device(device)
        done = [evaluate_run(run, split, rows.data, stores, chosen, *options) for run in opened]
        done = analysis.comparable(done)
        baseline, why_none = None, "It was left out with --skip-baseline."
        try:
            baseline = None if skip_baseline else _question_only(done[0], stores)
        except (PipelineError, OSError) as error:
            why_none = f"It could not be trained: {error}"
            say(f"The report has no question-only model to compare with. {why_none}")
        return write_report(done, baseline, images, output, why_none)


def write_report(
    evaluations: Sequence[Evaluation],
    baseline: Evaluation | None,
    images: PathLike | None = None,
    output: PathLike | None = None,
    why_no_baseline: str = "",
) -> dict[str, Any]:
    """`baseline` has the question-only model's answers to the same questions."""
    done = evaluations[0]
    path = _checked_path([each.run for each in evaluations], output)
    result = {
        "report": str(path),
        **analysis.summary(done),
        **baselines.figures(done, baseline),
        "calibrated": done.model.calibrated,
        "calibration_error": confidence.calibration_error(done.confidence, done.scores),
        "coverage": confidence.coverage(done.confidence, done.scores),
        "runs": analysis.compare(evaluations),
        "warnings": [warning for each in evaluations for warning in each.warnings],
    }
    cards = gallery(done, Path(images) if images else None)
    page = render(result, evaluations, cards, why_no_baseline)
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


def _question_only(done: Evaluation, features: Sequence[str]) -> Evaluation | None:
    if not done.run.first.manifest.model.image:
        return None
    store = done.stores[0]
    with suppress(PipelineError):  # the store that is scored need not hold the training pictures
        store = done.run.first.open_store() if features else store
    run = open_run(question_only(done.run, done.model.device, store))
    with silenced():
        model = TrainedRun(run, done.model.device)
        stores = stores_for(run, done.stores)
        return evaluate_on(run, model, done.data, done.located, stores, done.is_own)
