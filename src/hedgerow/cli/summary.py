"""`hedgerow summary` and `hedgerow lrtest`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.display import print_json, print_table, save_columns
from hedgerow.outputs import SUMMARY


def summary(
    model_file: options.ModelFile,
    level: Annotated[float, Option(help="Of the confidence intervals.")] = 0.95,
    out: options.TableOut = None,
    as_json: options.AsJson = False,
) -> None:
    """Print a regression's coefficients, with standard errors, intervals and p-values; the
    centres of k-means; or a scorecard's points."""
    from hedgerow.models.glm.results import summary_of
    from hedgerow.models.kmeans import KMeansPredictor
    from hedgerow.models.scorecard import scorecard_of
    from hedgerow.runtime.vertical_model import load_any

    if out:
        options.check_output(out, [model_file, *model_file.glob("*.json")], SUMMARY)
    model: Any = load_any(model_file)
    if getattr(getattr(model, "outline", model).settings, "points", None):
        options.refuse_unless("a regression", level=level != 0.95)
        card = scorecard_of(model)
        columns = card.columns()
        (print_json if as_json else _print_scorecard)(card)
    elif isinstance(getattr(model, "head", None), KMeansPredictor):
        options.refuse_unless("a regression", level=level != 0.95)
        columns = model.head.table(model.design)
        if as_json:
            print_json(columns)
        else:
            print_table(list(columns), zip(*columns.values(), strict=True))
    else:
        table = summary_of(model, level)
        columns = table.columns()
        (print_json if as_json else print)(table)
    if out:
        save_columns(out, columns)


def lrtest(
    first: Annotated[Path, Argument(metavar="MODEL", help="A regression.")],
    second: Annotated[Path, Argument(metavar="MODEL", help="One with more terms, or fewer.")],
    as_json: options.AsJson = False,
) -> None:
    """Test two nested regressions by their likelihood ratio."""
    from hedgerow.models.glm.comparison import likelihood_ratio_test
    from hedgerow.runtime.vertical_model import load_any

    test = likelihood_ratio_test(load_any(first), load_any(second))
    if as_json:
        print_json({name: getattr(test, name) for name in test.__struct_fields__[:3]})
    else:
        print(f"Likelihood ratio: {test}.")


def _print_scorecard(card: Any) -> None:
    scale = card.scale
    print(
        f"{scale.base_points:g} points are odds of {scale.base_odds:g} to 1 against the positive "
        f"class, and {scale.points_to_double:g} more double them."
    )
    if card.site:
        print(f"These are the columns of {card.site!r}. The other sites' points are added.")
    for each in filter(None, [card, card.own]):
        if each is card.own:
            print("\nFor applicants whom a partner lacks:")
        lines = ((line.column, line.bin, f"{line.points:.1f}") for line in each.bins)
        print_table(["column", "bin", "points"], lines)
