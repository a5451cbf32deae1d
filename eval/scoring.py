"""The result of `eval`, from a run or from a results file. The second never loads torch."""

from pathlib import Path
from typing import Any

from pipeline.cli.options import DEFAULT_RUN
from pipeline.errors import PipelineError
from pipeline.questions.discovery import find_data
from pipeline.questions.table import Split
from pipeline.runs.folder import Run, is_run
from pipeline.scoring.accuracy import summarize
from pipeline.scoring.results import read_results, write_results

RULES = {
    "2021": "the official VQA accuracy, 2021 rule",
    "2016": "the official VQA accuracy, 2016 rule",
    "exact": "exact match, for questions with fewer than four references",
}


def score_file(
    results: Path, split_name: str, data: Path | None, run: Path | None, rule: str, each: bool
) -> dict[str, Any]:
    try:
        found = find_data(Run(run).data_unless(data) if run else data)
    except PipelineError:
        if data or run or not is_run(Path(DEFAULT_RUN)):
            raise
        found = find_data(Run(Path(DEFAULT_RUN)).data_unless(None))
    split = found.read(split_name)
    return _result(split, read_results(results, split), results, rule, each)


def score_run(
    run: Run,
    split_name: str,
    data: Path | None,
    features: str | None,
    output: Path | None,
    rule: str | None,
    each: bool,
    device: str,
) -> dict[str, Any]:
    from pipeline.runs.evaluation import evaluate_run
    from pipeline.system.devices import claim_device

    done = evaluate_run(run, split_name, data, features, claim_device(device))
    output = output or run.path / f"results-{done.split.name}.json"
    write_results(output, done.split, done.answers)
    # Read back, so that what is scored and checked for completeness is the file itself.
    answers = read_results(output, done.split)
    result = _result(done.split, answers, output, rule or run.manifest.recipe.rule, each)
    return result | {"trained_on": done.trained_on}


def _result(split: Split, answers: list[str], file: Path, rule: str, each: bool) -> dict[str, Any]:
    unscored: dict[str, Any] = {
        "overall": None,
        "perAnswerType": {},
        "perQuestionType": {},
        "rule": None,
    }
    scores = summarize(split, answers, rule, each) if split.answered else unscored
    return scores | {"questions": len(split), "split": split.name, "results": str(file)}


def rule_in_words(rule: str) -> str:
    return " and ".join(RULES[part] for part in rule.split("+"))


def as_table(result: dict[str, Any]) -> str:
    heading = f"{result['split']}: {result['questions']:,} questions"
    if result["overall"] is None:
        return f"{heading}, with no answers to score. {result['results']} answers all of them."
    width = max(map(len, ["overall", *result["perAnswerType"], *result["perQuestionType"]])) + 2
    lines = []
    for title, key in (("Question type", "perQuestionType"), ("Answer type", "perAnswerType")):
        if result[key]:
            rows = (f"  {name:<{width}}{value:6.2f}" for name, value in result[key].items())
            lines += [title, *rows, ""]
    lines.append(f"{heading}, scored by {rule_in_words(result['rule'])}")
    lines.append(f"  {'overall':<{width}}{result['overall']:6.2f}")
    if result.get("trained_on"):
        lines.append(
            f"WARNING: the run was trained on {result['trained_on']:,} of these questions."
        )
    lines += [f"{key}\t{value:.2f}" for key, value in result.get("perQuestion", {}).items()]
    return "\n".join([*lines, f"Results: {result['results']}"])
