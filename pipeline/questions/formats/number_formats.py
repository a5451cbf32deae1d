"""A number or a date as a workbook shows it, for the usual format codes of ECMA-376, 18.8.31."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from functools import lru_cache

# Quoted text, an escaped or padding character, a bracket, a word, a run of one letter, a character.
TOKEN = re.compile(r'(?is)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|([ymdhs])\1*|.')
DIGITS = re.compile(r"([#0,]*)(?:(\.)(0*)(#*))?")
FRACTION = re.compile(r"(#+ )?[#?]+/(\?+|[1-9][0-9]*)")
COLOUR = re.compile(r"(?i)\[(black|blue|cyan|green|magenta|red|white|yellow|color ?[0-9]+)\]")
LOCALE = re.compile(r"\[\$-[0-9A-Ea-e]{3,4}\]")  # from F000 on, they stand for the system's format
ENGLISH = re.compile(r"(?i)\[\$-(0*[0-9a-f]?[048c]09|en-\w+)\]")
MONTHS = "January February March April May June July August September October November December"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
SIGNIFICANT_DIGITS = 15


def shown_as(value: object, code: str) -> str | None:
    """None where the code is not one that is known here."""
    sections = _sections(code)
    try:
        if isinstance(value, int | float):
            return _number(Decimal(f"{value:.{SIGNIFICANT_DIGITS}g}"), sections).strip()
        return _moment(value, sections[0]).strip()
    except ValueError, ArithmeticError:
        return None


@lru_cache(256)
def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers; then, if they differ, for negative ones and for zero."""
    sections: list[list[str]] = [[]]
    for token in (match[0] for match in TOKEN.finditer(code)):
        if token == ";":
            sections.append([])
        elif not (COLOUR.fullmatch(token) or ENGLISH.fullmatch(token)):
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token[0] in '"\\':
        return token[1:].removesuffix('"' * (token[0] == '"'))
    if token[0] in "_*":  # these only align the cell
        return ""
    if currency := re.fullmatch(r"\[\$([^\]-]+)(-[^\]]*)?\]", token):
        return currency[1]
    if token[0] == "[" or (token.isascii() and token.isalnum()):
        raise ValueError(token)
    return token


def _number(value: Decimal, sections: list[list[str]]) -> str:
    at = 1 if value < 0 else 2 if value == 0 else 0
    tokens, sign = (sections[at], "") if at < len(sections) else (sections[0], "-" * (value < 0))
    value = abs(value) * 100 ** tokens.count("%")
    places = [at for at, token in enumerate(tokens) if token.lower() in ("general", *"@#0?")]
    if not places:
        return sign + "".join(map(_literal, tokens))
    start, end = places[0] - (tokens[: places[0]][-1:] == ["."]), places[-1] + 1
    while "/" in tokens[start:] and end < len(tokens) and tokens[end] in "/123456789":
        end += 1
    if tokens[end : end + 1] == [","]:  # it would show thousands
        raise ValueError
    before, after = ("".join(map(_literal, part)) for part in (tokens[:start], tokens[end:]))
    inner = tokens[start:end]
    if "0" in inner and (mask := _mask(inner)):
        digits = _masked(_digits(value, "0" * inner.count("0")), mask)
    else:
        digits = _digits(value, "".join(inner).replace("\\ ", " "))
    return sign * bool(digits.strip("0.,")) + before + digits + after


def _mask(tokens: list[str]) -> list[str | None]:
    """For a code such as 00-00, its text with None in each digit's place; else nothing."""
    if {*tokens} & {*".,/?"} or {*tokens} <= {*"0#"}:
        return []
    return [None if token in "0#" else _literal(token) for token in tokens]


def _masked(digits: str, mask: list[str | None]) -> str:
    """Places are filled from the right, and the first takes what is left."""
    text = ""
    for part in reversed(mask[1:]):
        text, digits = (digits[-1:] + text, digits[:-1]) if part is None else (part + text, digits)
    return digits + text


def _digits(value: Decimal, code: str) -> str:
    if code.lower() in ("general", "@"):
        return f"{value.normalize():f}"
    if fraction := FRACTION.fullmatch(code):
        whole = int(value) if fraction[1] else 0
        if fraction[2].isdecimal():
            below = int(fraction[2])
            above = round((value - whole) * below)
        else:
            nearest = Fraction(value - whole).limit_denominator(10 ** len(fraction[2]) - 1)
            above, below = nearest.as_integer_ratio()
        if fraction[1] and above in (0, below):
            return str(whole + bool(above))
        return f"{whole or ''} {above}/{below}".strip()
    if not (parts := DIGITS.fullmatch(code.replace("?", "#"))):
        raise ValueError(code)
    left, point, needed, optional = parts.groups("")
    rounded = value.quantize(Decimal(10) ** -len(needed + optional), ROUND_HALF_UP)
    units, _, decimals = f"{rounded:{',' * (',' in left)}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(len(needed), "0")
    return units.lstrip("0").zfill(left.count("0")) + point + decimals


def _moment(value: object, tokens: list[str]) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1899, 12, 31), value)
    if not isinstance(value, datetime.datetime):
        raise ValueError(value)
    is_foreign = bool(tokens and LOCALE.fullmatch(tokens[0]))  # its names of months are unknown
    tokens = tokens[is_foreign:]
    value += datetime.timedelta(seconds=0.5)  # it is shown to the nearest second
    codes = [token.lower() for token in tokens]
    kinds = "".join(code[0] for code in codes if code[0] in "ymdhs")
    hour = (value.hour % 12 or 12) if "am/pm" in codes else value.hour
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}
    names = {"m": MONTHS.split()[value.month - 1], "d": DAYS.split()[value.weekday()]}
    parts, seen = [], 0
    for token, code in zip(tokens, codes, strict=True):
        if (kind := code[0]) not in "ymdhs":
            parts.append(("AM", "PM")[value.hour >= 12] if code == "am/pm" else _literal(token))
            continue
        is_minute = kind == "m" and (kinds[:seen][-1:] == "h" or kinds[seen + 1 : seen + 2] == "s")
        seen += 1
        if kind == "y":
            parts.append(f"{value.year:04}"[-2 if len(code) < 3 else 0 :])
        elif len(code) < 3:
            parts.append(str(value.minute if is_minute else numbers[kind]).zfill(len(code)))
        elif len(code) < 5 and kind in names and not is_foreign:
            parts.append(names[kind][: 3 if len(code) == 3 else None])
        else:
            raise ValueError(token)
    return "".join(parts)
