"""The result of `eval`, as text."""

from typing import Any

from pipeline.scoring.accuracy import rule_in_words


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
