"""A job's options as flags, built from their declarations in `runtime/options.py`.

A new option gets a flag of its own name with no change here. This module has only the shorter
spellings, and the options whose values are not plain numbers or words.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_origin

import typer

from hedgerow.cli.parsing import OptionGroup, Record
from hedgerow.errors import SettingError
from hedgerow.runtime.options import MODELS, DifferentialPrivacy, Option, options_in, options_of

_SPELLINGS = {
    "C": "--cost",
    "contrasts": "--contrast",
    "distribution": "--family",
    "hidden_layer_sizes": "--hidden",
    "l1_regularization": "--l1",
    "l2_regularization": "--l2",
    "max_bins": "--bins",
    "max_depth": "--depth",
    "min_samples_leaf": "--min-leaf",
    "n_clusters": "--clusters",
    "n_components": "--components",
    "n_estimators": "--trees",
    "n_init": "--starts",
    "n_iter_no_change": "--patience",
    "n_kept": "--keep-trees",
    "random_state": "--seed",
    "site_epsilons": "--site-epsilon",
    "test_terms": "--test-term",
}


class Flag(NamedTuple):
    """One way to give an option."""

    spelling: str
    type: Any  # that Typer converts to
    metavar: str | None = None
    parse: Callable[[Any], Any] = lambda value: value  # from that, to the option's value
    help: str | None = None  # if it is not the option's

    def help_for(self, option: Option) -> str:
        text = self.help or re.sub(r"`(\w+)`", lambda name: spelling_of(name[1]), option.help)
        text += " Repeatable." * (get_origin(self.type) is list)
        if self.help or option.default is None or option.default is False:
            return text
        defaults = option.default if isinstance(option.default, tuple) else [option.default]
        return f"{text}  [default: {' '.join(map(str, defaults))}]"

    def record(self, option: Option) -> Record:
        """With the choices of that option's model alone."""
        values = "|".join(filter(None, [self.metavar, *(() if self.help else option.choices)]))
        return f"{self.spelling.replace('/', ' / ')} {values}".strip(), self.help_for(option)


def spelling_of(name: str) -> str:
    return _SPELLINGS.get(name, f"--{name.replace('_', '-')}")


def flags_of(*options: Option) -> Sequence[Flag]:
    """For an option, or for those of one name in several models."""
    name = options[0].name
    if name in _SPECIAL:
        return _SPECIAL[name]
    spelling, types = spelling_of(name), {kind for option in options for kind in option.types}
    words = tuple(dict.fromkeys(word for option in options for word in option.words))
    if types == {bool}:
        negation = "" if options[0].default is False else f"/--no-{spelling[2:]}"
        return [Flag(spelling + negation, bool)]
    if types <= {str}:
        return [Flag(spelling, Literal[words] if words else str)]
    metavar = "INTEGER" if types == {int} else "NUMBER"
    if words or len(types) > 1:
        return [Flag(spelling, str, metavar, _number_or_word)]
    return [Flag(spelling, types.pop(), metavar)]


def _number_or_word(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _numbers_by_name(texts: list[str]) -> dict[str, float]:
    return {name: float(number) for name, number in (text.rsplit("=", 1) for text in texts)}


def _centres(texts: list[str]) -> list[list[float]]:
    return [[float(number) for number in text.split(",")] for text in texts]


def _contrasts(texts: list[str]) -> list[dict[str, float]]:
    from hedgerow.models.glm.contrasts import parse_contrast  # NumPy is slow to import

    return list(map(parse_contrast, texts))


def _monotone(spelling: str, sign: int, help: str) -> Flag:
    return Flag(spelling, list[str], "COLUMN", lambda names: dict.fromkeys(names, sign), help)


_SPECIAL: dict[str, Sequence[Flag]] = {
    "auxiliary": [Flag("--auxiliary", list[str], "COLUMN")],
    "class_weight": [
        Flag(
            "--balance-classes",
            bool,
            None,
            lambda _: "balanced",
            "Give each class the same total weight.",
        ),
        Flag("--class-weight", list[str], "CLASS=WEIGHT", _numbers_by_name, "One class's weight."),
    ],
    "contrasts": [Flag(spelling_of("contrasts"), list[str], "SUM", _contrasts)],
    "hidden_layer_sizes": [Flag(spelling_of("hidden_layer_sizes"), list[int], "UNITS")],
    "init": [Flag("--init", list[str], "NUMBER,NUMBER,...", _centres)],
    "max_features": [
        Flag("--max-features", str, "NUMBER", _number_or_word),
        Flag("--column-share", float, "SHARE", help="The same, always as a share: 1 is all."),
    ],
    "monotonic_cst": [
        _monotone("--increasing", 1, "Scores only rise with it."),
        _monotone("--decreasing", -1, "Scores only fall with it."),
    ],
    "propensity": [Flag("--propensity", Path, "MODEL")],
    "schema": [Flag("--schema", Path, "FILE")],
    "site_epsilons": [
        Flag(spelling_of("site_epsilons"), list[str], "SITE=EPSILON", _numbers_by_name)
    ],
    "test_terms": [Flag(spelling_of("test_terms"), list[str], "TERM")],
}


class DeclaredOptions(OptionGroup):
    """The group of the flags for some declared options."""

    flags: ClassVar[dict[str, tuple[str, Flag]]]  # by parameter: the option's name, and the flag
    __signature__: ClassVar[Signature]

    def __init_subclass__(cls, options: Iterable[Option]) -> None:
        by_name: dict[str, list[Option]] = {}
        for option in options:
            by_name.setdefault(option.name, []).append(option)
        cls.flags, parameters = {}, []
        for name, namesakes in by_name.items():
            for flag in (flags := flags_of(*namesakes)):
                key = name if len(flags) == 1 else flag.spelling[2:].replace("-", "_")
                cls.flags[key] = name, flag
                declared = typer.Option(
                    flag.spelling, metavar=flag.metavar, help=flag.help_for(namesakes[0])
                )
                annotation: Any = Annotated[flag.type | None, declared]
                parameters.append(
                    Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                )
        cls.__signature__ = Signature(parameters)

    def __init__(self, **given: Any) -> None:
        self.given = given
        self.spellings: dict[str, str] = {}  # how each option was given, for errors
        self._values: dict[str, Any] = {}
        for key, value in given.items():
            if value is not None:
                self._add(*self.flags[key], value)

    def get(self, name: str) -> Any:
        """None if the option was not given."""
        return self._values.get(name)

    def values(self) -> dict[str, Any]:
        """The options that were given, for `training_job`."""
        return dict(self._values)

    def _add(self, name: str, flag: Flag, given: Any) -> None:
        try:
            value = flag.parse(given)
        except ValueError:
            raise SettingError(f"Write {flag.spelling} as {flag.metavar}.") from None
        if (earlier := self.get(name)) is not None:
            both = f"both {self.spellings[name]} and {flag.spelling}"
            if not (isinstance(earlier, dict) and isinstance(value, dict)):
                raise SettingError(f"Do not give {both}.")
            if shared := earlier.keys() & value.keys():
                raise SettingError(f"{min(shared)!r} cannot be {both}.")
            value = earlier | value
        self._values[name], self.spellings[name] = value, flag.spelling


class Settings(
    DeclaredOptions, options=[option for model in MODELS for option in options_of(model).values()]
):
    """Every model's options."""


class PrivacyOptions(
    DeclaredOptions,
    options=[
        option for name, option in options_in(DifferentialPrivacy).items() if name != "epsilon"
    ],
):
    """Those that go with --epsilon."""
