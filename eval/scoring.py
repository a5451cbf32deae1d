"""The results of `eval` and `report`, as text."""

from typing import Any

from pipeline.scoring.accuracy import left_out_notes, rule_in_words
from pipeline.scoring.intervals import Difference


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
    lines.append(f"{heading}, scored by {rule_in_words(result['rule'])}")
    lines.append(f"  {'overall':<{width}}{result['overall']:6.2f}  {_interval(result)}")
    lines += _cautions(result)
    lines += [f"{key}\t{value:.2f}" for key, value in result.get("perQuestion", {}).items()]
    return "\n".join([*lines, f"Results: {result['results']}"])


def report_lines(result: dict[str, Any]) -> str:
    first, *others = result["runs"]
    lines = [f"{first['overall']:6.2f}  {first['run']}  {_interval(result)}"]
    lines += [f"{r['overall']:6.2f}  {r['run']}  {Difference(**r['difference'])}" for r in others]
    if result["gain"]:
        gain = Difference(**result["gain"])
        lines.append(f"{result['question_only']:6.2f}  the question alone; the picture adds {gain}")
    lines.append(f"{result['commonest']:6.2f}  always the commonest answer")
    lines.append(f"{result['ceiling']:6.2f}  the most that its possible answers could score")
    return "\n".join([*lines, *_cautions(result), f"Open {result['report']}"])


def _interval(result: dict[str, Any]) -> str:
    return "(95% interval {:.2f} to {:.2f})".format(*result["interval"])


def _cautions(result: dict[str, Any]) -> list[str]:
    return [*left_out_notes(result), *(f"WARNING: {text}" for text in result.get("warnings", ()))]
