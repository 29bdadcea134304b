"""Finds the settings that the runs of one mean have in common."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from launcher.results.run_settings import RunSettings, differing, parse_number

_UNSIGNED_NUMBER = r"[0-9]+(?:\.[0-9]+)*(?:e[-+]?[0-9]+)?"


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
