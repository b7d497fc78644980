"""When two spellings are one value. Categories, labels, `keep`, `recode` and ids all ask here.

Letter case and a float's ".0" never count. Other zeros count only in a column that uses them to
tell codes apart, and yes, Y, true and 1 are one value only in a column of flags.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from hedgerow.data.table import fold

FLAG_PAIRS = (("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"), ("0", "1"))
FLAG_SPELLINGS = tuple(
    (case(no), case(yes)) for no, yes in FLAG_PAIRS for case in (str.lower, str.title, str.upper)
)
_TRUTHS = {word: bool(place) for pair in FLAG_PAIRS for place, word in enumerate(pair)}
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)\.0")
_NUMERAL = re.compile(r"(?:\+|(-))?([0-9]+)(?:\.([0-9]+))?")


def canonical(text: str) -> str:
    """The form that is the same for "Yes" and "yes", and for "1.0" and "1"."""
    text = fold(text)
    return text[:-2] if text.endswith(".0") and _WHOLE_FLOAT.fullmatch(text) else text


def unpadded(text: str) -> str:
    """What is left of a code that was read as a number: "+007.50" is "7.5"."""
    text = fold(text)
    if not (match := _NUMERAL.fullmatch(text)):
        return text
    sign, whole, fraction = match.groups("")
    return f"{sign}{whole.lstrip('0') or 0}.{fraction.rstrip('0')}".removesuffix(".")


def is_numeral(text: str) -> bool:
    return bool(_NUMERAL.fullmatch(text.strip()))


def truth(text: str) -> bool | None:
    """What a value means, if its column holds flags."""
    return _TRUTHS.get(canonical(text))


def are_flags(names: Iterable[str]) -> bool:
    """Whether a column's values include a pair such as yes and no, and beside those only words such
    as "unknown". So M and F are not flags, nor N, S and Y, nor 0, 1 and 2."""
    words = set(map(canonical, names))
    others = words - _TRUTHS.keys()
    pairs = FLAG_PAIRS[:3] if others else FLAG_PAIRS
    return any(words.issuperset(pair) for pair in pairs) and not any(
        len(word) == 1 or is_numeral(word) for word in others
    )


def flag_spelling(levels: Collection[str]) -> tuple[str, str] | None:
    """How a column of text writes no and yes, if it is of flags. It may have only one of them."""
    words = set(map(canonical, levels))
    if not (are_flags(words) or words <= {word for pair in FLAG_PAIRS[:3] for word in pair}):
        return None
    written = {level.strip() for level in levels}
    used = [its for its in FLAG_SPELLINGS if words.intersection(map(fold, its))]
    return next((its for its in used if written.intersection(its)), used[0] if used else None)


def common_spelling(spellings: Collection[tuple[str, str]]) -> tuple[str, str]:
    """The plainest words among several sites', in lower case unless the sites agree on another."""
    no, yes = first = min(spellings, key=FLAG_SPELLINGS.index)
    is_disputed = any(its != first and fold(its[0]) == fold(no) for its in spellings)
    return (fold(no), fold(yes)) if is_disputed else first


def zeros_count(names: Iterable[str]) -> bool:
    """Whether some differ only in their zeros, as the diagnoses 0389 and 389 do."""
    codes = set(map(canonical, names))
    return len(set(map(unpadded, codes))) < len(codes)


def places_of(texts: Sequence[str], names: Sequence[str]) -> list[int]:
    """Each text's place among the names, or -1. No text affects another's."""
    exact = {fold(name): place for place, name in enumerate(names)}
    places = [exact.get(fold(text), -1) for text in texts]
    if -1 not in places:
        return places
    numerals, has_flags = [name for name in exact if is_numeral(name)], are_flags(exact)
    if not numerals and not has_flags:
        return places
    form = canonical if zeros_count(numerals) else unpadded
    alike = {form(name): exact[name] for name in reversed(numerals)}
    if has_flags:
        by_truth = {truth(name): place for name, place in exact.items()}
        alike = {word: by_truth[meaning] for word, meaning in _TRUTHS.items()} | alike
    pairs = zip(texts, places, strict=True)
    return [alike.get(form(text), -1) if place < 0 else place for text, place in pairs]


def distinct(names: Collection[str], keeps_zeros: bool) -> list[str]:
    """One spelling of each value, in the order given. `places_of` finds the others among them."""
    form, chosen = canonical if keeps_zeros else unpadded, dict[str, str]()
    for name in sorted(names, key=lambda name: (-len(canonical(name)), len(name), name)):
        chosen.setdefault(form(name), name)
    kept = set(chosen.values())
    if are_flags(kept):
        words = set(map(canonical, kept))
        pair = next(pair for pair in FLAG_PAIRS if words.issuperset(pair))
        kept = {name for name in kept if truth(name) is None or canonical(name) in pair}
    return [name for name in dict.fromkeys(names) if name in kept]


def own_values(levels: Sequence[str]) -> list[str]:
    """Of a column whose rows are all at hand. A value in several letter cases is in lower case."""
    spellings: dict[str, str] = {}
    for level in levels:
        key = canonical(level)
        spellings[key] = key if spellings.get(key, level) != level else level
    return distinct(list(spellings.values()), keeps_zeros=True)
