"""What keeps runs apart beyond their jobs' settings, and which settings the runs of one mean have in common."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from launcher.results.points import Point
from launcher.results.run_settings import RunSettings, differing, parse_number
from launcher.results.selection import mean_of
from launcher.results.values import is_text
from launcher.runs.record import Measurement
from launcher.values import replace

_UNSIGNED_NUMBER = r"[0-9]+(?:\.[0-9]+)*(?:e[-+]?[0-9]+)?"


def one_for_each_file(points: Sequence[Point]) -> Iterator[Point]:
    """Yield the points, and for a run that wrote several files of metrics, a point for each of those."""
    for point in points:
        by_file: dict[str, list[Measurement]] = {}
        for each in point.run.measurements if point.run else ():
            if each.file:
                by_file.setdefault(each.file, []).append(each)
        if point.run is None or not by_file:
            yield point
            continue
        for name, own in by_file.items():
            run = replace(point.run, metrics=mean_of(own), measurements=tuple(own) if own[1:] else ())
            yield replace(point, run=run, file=name)


def with_code_and_file(points: Sequence[Point], settings: Sequence[RunSettings]) -> list[RunSettings]:
    """Add each point's file of metrics, and the hash of its code where that differs. The folder is then `project`."""
    hashes = [point.run.code_hash or "unknown" for point in points if point.run]
    if len(set(hashes)) > 1:
        name, folder = ("job.code", "job.project") if "job.code" in settings[0] else ("code", "project")
        codes = ((point.run.code_hash or "unknown") if point.run else hashes[0] for point in points)
        settings = [each | {folder: each[name], name: code} for each, code in zip(settings, codes, strict=True)]
    return [each | {"file": point.file} if point.file else each for point, each in zip(points, settings, strict=True)]


def reported_texts(points: Sequence[Point], settings: Sequence[RunSettings]) -> list[RunSettings]:
    """Return each point's text metrics, such as `dataset`. One that differs in every run is a time or a path."""
    reports = [point.run.metrics if point.run and point.state == "succeeded" else {} for point in points]
    texts = [{name: value for name, value in each.items() if is_text(value)} for each in reports]
    kept = {}
    for name in dict.fromkeys(name for each in texts for name in each):
        values = [each[name] for each in texts if name in each]
        # The generated graph that stands in for a dataset must not pass for it, even in a table of two runs.
        if name == "dataset" or len(values) == 1 or len(set(values)) < len(values):
            kept[name] = f"{name} (metric)" if any(name in each for each in settings) else name
    echoes = {
        name
        for name in kept
        if all(each.get(name) == own[name] for each, own in zip(settings, texts, strict=True) if name in own)
    }
    return [{kept[name]: value for name, value in each.items() if name in kept.keys() - echoes} for each in texts]


def with_texts(
    settings: Sequence[RunSettings], texts: Sequence[RunSettings], has_result: Sequence[bool]
) -> list[RunSettings]:
    """Add the texts to the settings. A run without a result counts towards the first row that has its settings."""
    first: dict[frozenset[tuple[str, str]], RunSettings] = {}
    for each, own, is_counted in zip(settings, texts, has_result, strict=True):
        if is_counted:
            first.setdefault(frozenset(each.items()), own)
    return [
        each | (own if is_counted else first.get(frozenset(each.items()), {}))
        for each, own, is_counted in zip(settings, texts, has_result, strict=True)
    ]


def splits_by_code(settings: Sequence[RunSettings]) -> bool:
    """Tell whether some rows differ in nothing but their code."""
    rows = {frozenset(each.items()) for each in settings}
    without_code = {frozenset(item for item in each if item[0] != "code") for each in rows}
    return "code" in differing(settings) and len(without_code) < len(rows)


def split_off_numbers(option: str, settings: Sequence[RunSettings]) -> list[RunSettings]:
    """Leave an option its first number, and put any others under `after OPTION`.

    In `--seed 0 64`, the 64 may well be another argument, which a mean over the seed must not take in.
    """

    def numbers(each: RunSettings) -> list[str]:
        words = each.get(option, "").split()
        return words if all(parse_number(word) is not None for word in words) else []

    def split(each: RunSettings) -> RunSettings:
        words = numbers(each)
        return each | {option: words[0], f"after {option}": " ".join(words[1:])} if words[1:] else each

    # `a --seed 1 && b --seed 1` has the number twice.
    return list(map(split, settings) if any(len(set(numbers(each))) > 1 for each in settings) else settings)


def without(averaged: Sequence[str], settings: Sequence[RunSettings]) -> list[RunSettings]:
    """Drop the averaged settings, and their values where they only recur in another, as in `--out runs/seed3`."""
    rest = [{name: value for name, value in each.items() if name not in averaged} for each in settings]
    values = [{each[name] for name in averaged if each.get(name)} for each in settings]
    for name in differing(rest) if averaged else ():
        having = [number for number, each in enumerate(rest) if name in each]
        texts = [rest[number][name] for number in having]
        masked = _masked(texts, [values[number] for number in having])
        if all("*" in text and text != "*" for text in masked) and len(set(masked)) < len(set(texts)):
            for number, text in zip(having, masked, strict=True):
                rest[number][name] = text
    return rest


def _masked(texts: Sequence[str], values: Sequence[Collection[str]]) -> list[str]:
    """Put `*` in each place where all texts of one form have one of their own values.

    So `layers2/seed2` keeps its first 2 if there is also `layers2/seed1`.
    """
    words = {value for each in values for value in each if not re.fullmatch(_UNSIGNED_NUMBER, value)}
    whole_words = (rf"(?<![0-9]){re.escape(word)}(?!\.?[0-9])" for word in sorted(words, key=len, reverse=True))
    pattern = re.compile(f"({'|'.join([*whole_words, _UNSIGNED_NUMBER])})")
    forms: dict[tuple[str, ...], list[tuple[list[str], Collection[str]]]] = defaultdict(list)
    split_texts = [pattern.split(text) for text in texts]  # The matches are at the odd places.
    for parts, own in zip(split_texts, values, strict=True):
        forms[tuple(parts[::2])].append((parts, own))
    for form, members in forms.items():
        for place in range(1, 2 * len(form) - 1, 2):
            if all(parts[place] in own for parts, own in members):
                for parts, _ in members:
                    parts[place] = "*"
    return ["".join(parts) for parts in split_texts]
