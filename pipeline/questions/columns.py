"""Which of a file's fields hold the image, the question, the answer and the rest."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase

from pipeline.errors import PipelineError, examples, unknown

Columns = Mapping[str, str]  # what --columns says: for a role, its fields, joined by +
Fields = dict[str, tuple[str, ...]]  # for each role that a file fills, the fields that do

# For each role, the usual names without case or separators. The earliest present is taken.
USUAL = {
    role: names.split()
    for role, names in {
        "image": "image imagepath filepath filename imagefile imagefilename imagename imageid img "
        "imgname imgpath imgfile imgfilename imgid images picture photo figurepath imageurl imgurl",
        "question": "question questiontext questions query prompt instruction sent text "
        "sentence statement",
        "answer": "answers answer directanswers answertext gtanswers gtanswer correctanswer "
        "multiplechoiceanswer groundtruth label labels correctchoiceidx answeridx answerindex "
        "response completion",
        "id": "questionid qid id qaid questionindex",
        "choices": "choices options answerchoices answeroptions multiplechoices "
        "multichoiceoptions candidates candidateanswers",
        "split": "split",
        "group": "",  # only on request: a column of that name is as often a diagnosis
        "answer_type": "answertype",
        "question_type": "questiontype",
    }.items()
}
# These name captions as often as questions.
DOUBTFUL = ("prompt", "instruction", "sent", "text", "sentence", "statement")
INDEXES = ("correctchoiceidx", "answeridx", "answerindex")  # answers that are keys by their name
NUMBERED_ANSWER = re.compile(r"answer([0-9]{1,3})")
NUMBERED_CHOICE = re.compile(r"(?:choice|option)(?:[0-9]{1,3}|[a-z])|(?:answer|opt?)[a-h]")
# The only names of choices to a run of formats 1 to 3.
EARLIER_CHOICE = re.compile(r"answerchoices|(?:choice|option)(?:[0-9]{1,3}|[a-z])|[a-h]")
NUMBERED_IMAGE = re.compile(r"(?:image|img)[0-9]{1,2}")
OTHER_LAYOUTS = (
    "Tables are read, with a row for each question: CSV, JSON, Parquet or a workbook. For any "
    "other layout, load it in Python, and give pipeline.fit, train or evaluate the rows: "
    'data=[{"image": PATH_OR_PICTURE, "question": ..., "answer": ...}, ...].'
)
AGAIN = " (again)"  # tells a header's second column from its first


@lru_cache(4096)
def name_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.replace(AGAIN, "").lower())


def parse_columns(columns: str | Mapping[str, object] | None) -> dict[str, str]:
    """`image=A,question=B`, or a mapping. A role that is given nothing is left unfilled."""
    if isinstance(columns, str):
        pairs = [item.partition("=") for item in columns.split(",") if item.strip()]
        if bare := [role for role, equals, _ in pairs if not equals]:
            raise PipelineError(
                f"Cannot read '{bare[0]}' in --columns. Write image=A,question=B,answer=C."
            )
        columns = {role: name for role, _, name in pairs}
    parsed = {}
    for given, name in (columns or {}).items():
        role = given.strip().lower().replace("answers", "answer")
        if role not in USUAL:
            raise unknown("role in --columns", given, USUAL)
        parsed[role] = "" if name is None else str(name).strip()
    return parsed


def find_fields(names: Iterable[str], columns: Columns) -> Fields:
    """`numbered` holds answer_1, answer_2, ... where they stand beside another answer."""
    names = list(names)
    found = {role: _given(text, names) for role, text in columns.items()}
    taken = {name for given in found.values() for name in given}
    taken -= {name for name in found.get("group", ()) if name_key(name) in USUAL["image"]}
    free = {name_key(name): name for name in reversed(names) if name not in taken}
    for role in USUAL.keys() - found.keys():
        found[role] = tuple([free[usual] for usual in USUAL[role] if usual in free][:1])
    if "image" not in columns:  # so that a question's second picture is not overlooked
        found["image"] += _numbered(NUMBERED_IMAGE, free)
    if "choices" not in columns and not found["choices"]:
        letters = tuple(map(free.__getitem__, takewhile(free.__contains__, ascii_lowercase)))
        found["choices"] = _numbered(NUMBERED_CHOICE, free) or letters * (len(letters) > 1)
    if "answer" not in columns and (numbered := _numbered(NUMBERED_ANSWER, free)):
        found["numbered" if found["answer"] else "answer"] = numbered
    return {role: found[role] for role in (*USUAL, "numbered") if found.get(role)}


def require_fields(
    path: Path, names: Sequence[str], columns: Columns, roles: Sequence[str]
) -> Fields:
    """Refuse a file that lacks one of the `roles`, or that leaves in doubt which field is meant."""
    fields = find_fields(names, columns)
    if lacking := [role for role in roles if role not in fields]:
        if len(names) < len(roles) or (lacking == ["image"] and {*names} == {"question", "answer"}):
            raise PipelineError(
                f"{path} has a layout that is not read: its rows do not hold both the "
                f"{' and the '.join(roles)}. {OTHER_LAYOUTS}"
            )
        named = [f"{role} ({columns[role]})" if columns.get(role) else role for role in lacking]
        mend = ",".join(f"{role}=FIELD" for role in dict.fromkeys([*lacking, "answer"]))
        raise PipelineError(
            f"{path} needs a column for the {' and the '.join(named)}. {found_fields(names)} "
            f"Say which is which with --columns {mend}; without a header, by positions from 1. "
            "If no fields will do, this layout is not read: load it in Python, and pass its rows "
            "as data= (see docs/data.md)."
        )
    for role, chosen in fields.items():
        for name in chosen:
            twins = [other for other in names if name_key(other) == name_key(name)]
            if name + AGAIN in twins or (len(twins) > 1 and role not in columns):
                raise PipelineError(f"{path} has two columns named '{name}'. Remove or rename one.")
    return fields


def check_question(path: Path, names: Sequence[str], columns: Columns) -> None:
    """Beside `sentence`, a field named `query` may as well be the term that found the picture."""
    rivals = [name for name in names if name_key(name) in USUAL["question"]]
    if "instruction" in map(name_key, rivals):  # which may only say how to answer the input
        rivals += [n for n in names if name_key(n) == "input" and n not in columns.values()]
    is_plain = "question" in columns or any(
        name_key(name).startswith("question") for name in rivals
    )
    if len(rivals) > 1 and not is_plain:
        raise PipelineError(
            f"{path} has the fields {examples(rivals)}, and any could be the question. Add one of "
            f"{', '.join(f'question={name}' for name in rivals)} to --columns."
        )


def found_fields(names: Iterable[str]) -> str:
    return f"The fields found are: {examples([name[:40] for name in names], 30) or 'none'}."


def _given(text: str, names: Sequence[str]) -> tuple[str, ...]:
    def find(wanted: str) -> str | None:
        if wanted in names:
            return wanted
        if wanted.isdecimal() and len(wanted) < 6:
            return names[int(wanted) - 1] if 0 < int(wanted) <= len(names) else None
        return next((name for name in names if name_key(name) == name_key(wanted) != ""), None)

    found = [find(part.strip()) for part in ([text] if text in names else text.split("+"))]
    return tuple(filter(None, found)) if text and all(found) else ()


def _numbered(pattern: re.Pattern[str], free: Mapping[str, str]) -> tuple[str, ...]:
    keys = sorted(filter(pattern.fullmatch, free), key=lambda key: (len(key), key))
    return tuple(free[key] for key in keys)
