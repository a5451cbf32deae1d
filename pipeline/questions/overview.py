"""What `pipeline data` shows of a data set."""

from collections import Counter
from typing import Any

import pyarrow.compute as pc

from pipeline.questions.dataset import DataSet
from pipeline.questions.spellings import look_alikes, tally
from pipeline.questions.table import Split, distinct


def overview(data: DataSet, rows: int) -> dict[str, Any]:
    splits = {name: _describe(data, name, rows) for name in data.splits}
    read = [data.read(name) for name in data.splits]
    counts = tally(sum(map(_free_answers, read), Counter[str]()))
    return {
        "splits": splits,
        "answer_keys": data.answer_keys,
        "passed_over": data.passed_over,
        "similar_answers": [dict(group) for group in look_alikes(counts)],
        "single_answers": [answer for answer, count in counts if count == 1],
        "merged": sum(map(_merged, read)) if data.answer_map else None,
    }


def _merged(split: Split) -> int:
    """How many labels its answer map changes."""
    meant, written = (pc.list_flatten(split.table[column]) for column in ("answers", "written"))
    return int(pc.not_equal(meant, written).to_numpy().sum())


def _free_answers(split: Split) -> Counter[str]:
    free = pc.equal(pc.list_value_length(split.table["choices"]), 0)
    counts = pc.list_flatten(split.table["answers"].filter(free)).value_counts()
    return Counter(dict(zip(*(part.to_pylist() for part in counts.flatten()), strict=True)))


def _describe(data: DataSet, name: str, rows: int) -> dict[str, Any]:
    split, sources = data.read(name), data.files(name)
    first = split.table.select(["image", "question", "answers", "choices"])[:rows].to_pylist()
    fields = data.fields(sources[0])
    if numbered := fields.pop("numbered", ()):
        role = "choices" if first[0]["choices"] and "choices" not in fields else "answer"
        fields[role] = fields.get(role, ()) + numbered
    files = (path for source in sources for path in (source.path, source.annotations) if path)
    return {
        "questions": len(split),
        "images": len(distinct(split.table["image"])[0]),
        "groups": len(set(distinct(split.table["group"])[0]) - {""}),
        "answered": split.answered,
        **split.omissions,
        "files": list(map(str, dict.fromkeys(files))),
        "columns": {role: "+".join(names) for role, names in fields.items()},
        "first": {key: first[0][key] for key in ("image", "question", "answers")},
        "rows": first,
    }
