"""What `pipeline data` shows of a data set."""

from typing import Any

from pipeline.questions.dataset import DataSet
from pipeline.questions.table import distinct


def overview(data: DataSet, rows: int) -> dict[str, Any]:
    splits = {name: _describe(data, name, rows) for name in data.splits}
    return {"splits": splits, "answer_keys": data.answer_keys, "passed_over": data.passed_over}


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
