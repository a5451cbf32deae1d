"""The results of `eval` and `report`, as text."""

from collections.abc import Sequence
from typing import Any

from pipeline.inference.replies import count_note
from pipeline.scoring.accuracy import left_out_notes, scored_by
from pipeline.scoring.breakdown import kind_rows
from pipeline.scoring.intervals import Difference, seeds_in_words
from pipeline.system.console import escaped


def as_table(result: dict[str, Any]) -> str:
    heading = f"{result['split']}: {result['questions']:,} questions"
    if result["overall"] is None:
        return f"{heading}, with no answers to score. {result['results']} answers all of them."
    width = max(map(len, ["overall", *result["perAnswerType"], *result["perQuestionType"]])) + 2
    lines = []
    for title, key in (("Question type", "perQuestionType"), ("Answer type", "perAnswerType")):
        if counts := result["counts"][key]:
            rows = (f"  {n:<{width}}{result[key][n]:6.2f}  of {counts[n]:,}" for n in counts)
            lines += [title, *rows, ""]
    lines.append(f"{heading}, scored by {scored_by(result)}")
    lines.append(f"  {'overall':<{width}}{result['overall']:6.2f}  {_interval(result)}")
    if result.get("unfamiliar", {}).get("rows"):
        lines.append(count_note(result["unfamiliar"]))
    lines += [*_further(result), *_cautions(result)]
    lines += [f"{key}\t{value:.2f}" for key, value in result.get("perQuestion", {}).items()]
    lines += [f"Details: {result['details']}"] if "details" in result else []
    return "\n".join([*lines, f"Results: {result['results']}"])


def report_lines(result: dict[str, Any]) -> str:
    first, *others = result["runs"]
    lines = [f"{result['split']}: {result['questions']:,} questions, scored by {scored_by(result)}"]
    lines += [f"{first['overall']:6.2f}  {first['run']}  {_interval(result)}"]
    lines += [f"{r['overall']:6.2f}  {r['run']}  {Difference(**r['difference'])}" for r in others]
    if result["gain"]:
        gain = Difference(**result["gain"])
        lines.append(f"{result['question_only']:6.2f}  the question alone; the picture adds {gain}")
    lines.append(f"{result['commonest']:6.2f}  always the commonest answer")
    lines.append(f"{result['ceiling']:6.2f}  the most that its possible answers could score")
    return "\n".join(
        [*lines, *_further(result, others), *_cautions(result), f"Open {result['report']}"]
    )


def _further(result: dict[str, Any], others: Sequence[dict[str, Any]] = ()) -> list[str]:
    """The seeds, the kinds of question, and the cells of --by with each other run's beside them."""
    lines = [f"  {seeds_in_words(result['seeds'])}"] if result.get("seeds") else []
    if kinds := kind_rows(result):
        lines += ["", "By kind of question, with 95% intervals"]
        lines += [f"  {_cell(score, span, count)}  {name}" for name, count, score, span in kinds]
    for column, cells in result.get("by", {}).items():
        lines += [
            "",
            f"By {column}, with 95% intervals"
            + "".join(f"; then {r['run']} and its lead" for r in others),
        ]
        for value, cell in cells.items():
            line = f"  {_cell(cell['overall'], cell['interval'], cell['questions'])}"
            for theirs in (run["by"][column][value] for run in others):
                line += f"  {theirs['overall']:6.2f}  {Difference(**theirs['difference'])!s:<26}"
            lines += [f"{line}  {escaped(value, one_line=True) or '(blank)'}"]
    return lines


def _cell(score: float, interval: Sequence[float], count: int) -> str:
    return f"{score:6.2f}  {'[{:.2f}, {:.2f}]'.format(*interval):<16} of {count:<6,}"


def _interval(result: dict[str, Any]) -> str:
    return "(95% interval {:.2f} to {:.2f})".format(*result["interval"])


def _cautions(result: dict[str, Any]) -> list[str]:
    return [*left_out_notes(result), *(f"WARNING: {text}" for text in result.get("warnings", ()))]
