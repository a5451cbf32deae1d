"""`pipeline data`: how the question files are read."""

from typing import Any

import click

from pipeline.cli import options
from pipeline.errors import examples

FIRST_ROWS, SHOWN = 3, 30


@click.command()
@options.questions
@options.reading
@options.as_json
def data(as_json: bool, **given: Any) -> dict[str, Any]:
    """Show how the question files are read: splits, counts, first rows and odd spellings.

    \b
    Example:
      pipeline data
      pipeline data --data train=a.csv --data val=b.csv --columns question=query,group=patient
    """
    from pipeline.questions.discovery import find_data
    from pipeline.questions.overview import overview

    result = overview(find_data(**given), FIRST_ROWS)
    return options.show(result, as_json, _as_text(result))


def _as_text(result: dict[str, Any]) -> str:
    from pipeline.questions.table import CAUSES

    lines = []
    for name, split in result["splits"].items():
        counts = f"{name}: {split['questions']:,} questions on {split['images']:,} images"
        counts += f" in {split['groups']:,} groups" * bool(split["groups"])
        counts += "".join(f"; {split[k]:,} more {why}" for k, why in CAUSES.items() if split[k])
        lines += [counts + "; no answers" * (not split["answered"])]
        lines += [f"  files    {examples(split['files'], 3)}"]
        if split["columns"]:
            used = ",".join(f"{role}={field}" for role, field in split["columns"].items())
            lines += [f"  columns  {used}"]
        for row in split["rows"]:
            choices = f"  (of {examples(row['choices'])})" * bool(row["choices"])
            said = f"{row['image']} | {row['question']} | {examples(row['answers'], 4)}{choices}"
            lines += ["  " + "".join(c if c.isprintable() else " " for c in said)]
    if result["merged"] is not None:
        lines += [f"--answer-map changes {result['merged']:,} of the labels."]
    if groups := result["similar_answers"]:
        lines += ["Answers that look alike, with their counts. --answer-map can merge them:"]
        for group in groups[:SHOWN]:
            lines += ["  " + " | ".join(f"{answer} ({n:,})" for answer, n in group.items())]
        lines += [f"  and {len(groups) - SHOWN:,} more, which --json lists"] * (len(groups) > SHOWN)
    if single := result["single_answers"]:
        shown = " | ".join(answer[:60] for answer in single[:SHOWN])
        lines += [
            f"Answers that occur once ({len(single):,}): {shown}" + " …" * (len(single) > SHOWN)
        ]
    if result["answer_keys"]:
        lines += [f"Answers beside choices are read as --answer-keys {result['answer_keys']}."]
    if result["passed_over"]:
        lines += [f"Passed over: {', '.join(result['passed_over'])}"]
    if not {"val"} & result["splits"].keys() and {"train", "all"} & result["splits"].keys():
        lines += ["There is no val split, so `train` will hold out a tenth of the pictures."]
    # A file's name need not be UTF-8. Its odd bytes are shown as they are in a store.
    return "\n".join(lines).encode(errors="surrogateescape").decode(errors="backslashreplace")
