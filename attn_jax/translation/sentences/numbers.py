"""Finds the numbers and codes that a translation lost, and those that it has in their place."""

import re
from collections import Counter
from typing import NamedTuple

_MONTH = "JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC"
_DATE = rf"\d{{4}}-\d\d-\d\d|\d\d?-\d\d?-\d\d|\d++[/-](?:{_MONTH})[A-Z]*+[/-]\d|(?:{_MONTH})[A-Z]*+[/-]\d\d?[/-]\d"
# 19-2207-C, DE811122233 and A320, but not 21st, 5km, 20-year, or a date.
_IN_GROUPS = rf"(?<!\d[/-])(?=[A-Z_/-]{{0,40}}\d)(?=[\d_/-]{{0,40}}[A-Z]|\d++(?:-\d++){{2}})(?!{_DATE})"
CODE = re.compile(
    rf"(?<![A-Za-z\d])(?:{_IN_GROUPS}[A-Z\d]++(?:[_/-][A-Z\d]++(?![a-z]))++|\d*+[A-Za-z]++\d[A-Za-z\d]*+)"
)
_IN_THOUSANDS = r"\d{1,3}(?:[ \u00a0\u202f]\d{3}(?!\d))++(?:[.,]\d++)?"
_NUMBER = re.compile(rf"(?P<code>{CODE.pattern})|{_IN_THOUSANDS}|\d++(?:[.,:'\u2019]\d++)*+")
_BEFORE_THOUSANDS = re.compile(r"[.,'\u2019\s](?=\d{3}(?!\d))")
_AFTERNOON = re.compile(r" ?p\.?m\b", re.IGNORECASE)
_DIGITS = re.compile(r"\d+")


class Changes(NamedTuple):
    lost: list[tuple[int, int]]  # places in the source
    stray: list[tuple[int, int]]  # and in the translation


def changed_numbers(source: str, translation: str) -> Changes:
    """Compares numbers by value: 1,500.5 may become 1 500,5, 3 pm may become 15, and a date may be reordered."""
    if not _DIGITS.search(source + translation):
        return Changes([], [])
    written: dict[tuple[str, ...], list[re.Match[str]]] = {}
    for number in _NUMBER.finditer(translation):
        written.setdefault(_value(number), []).append(number)
    unmatched = []
    for number in _NUMBER.finditer(source):
        if same := next(filter(None, map(written.get, _forms(number))), None):
            same.pop(0)
        else:
            unmatched.append(number)

    stray = [number for numbers in written.values() for number in numbers]
    parts, lost = Counter(part for number in stray for part in _parts(_value(number))), []
    for number in unmatched:
        forms = (Counter(_parts(form)) for form in _forms(number))
        own = next((form for form in forms if form and form <= parts), None)
        is_decimal = len(_value(number)) == 2 and ":" not in number[0]
        if own and not is_decimal:
            parts -= own
        else:
            lost.append(number.span())
    return Changes(lost, sorted(x.span() for x in stray if any(parts[part] for part in _parts(_value(x)))))


def _forms(number: re.Match[str]) -> list[tuple[str, ...]]:
    first, *rest = value = _value(number)
    if len(first) <= 2 and first.isdigit() and _AFTERNOON.match(number.string, number.end()):
        return [value, (str(int(first) + 12), *rest)]
    return [value]


def _value(number: re.Match[str]) -> tuple[str, ...]:
    """Returns a code as it is, or a number's runs of digits in ASCII, whatever their script."""
    runs = _DIGITS.findall(_BEFORE_THOUSANDS.sub("", number[0]))
    return (number[0],) if number["code"] else tuple("".join(str(int(digit)) for digit in run) for run in runs)


def _parts(value: tuple[str, ...]) -> list[str]:
    """Returns the runs without zero padding: the 05 of a date is 5, and the 00 of a time is dropped."""
    return [run.lstrip("0") if len(run) == 2 else run for run in value if run != "00"]
