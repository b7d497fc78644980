"""`hedgerow survival`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hedgerow.cli import options
from hedgerow.cli.balance import Estimand
from hedgerow.cli.display import print_json, print_table, save_columns
from hedgerow.cli.parsing import with_groups
from hedgerow.errors import SettingError
from hedgerow.outputs import CURVES

_SHOWN_STEPS = 12


@with_groups(without=["allow_dropouts"])
def survival(
    where: options.Sites,
    *,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The time to the event or to censoring.")
    ] = None,
    event: Annotated[
        str | None, Option(metavar="COLUMN", help="True if the event was seen; or its cause.")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="A curve for each group, and the log-rank test.")
    ] = None,
    entry: Annotated[
        str | None, Option(metavar="COLUMN", help="The time at which follow-up began.")
    ] = None,
    competing: Annotated[
        bool, Option("--competing", help="The cumulative incidence of each cause in --event.")
    ] = False,
    censored: Annotated[
        str | None, Option(metavar="VALUE", help="With --competing: means no event.  [default: 0]")
    ] = None,
    propensity: Annotated[
        Path | None, Option(metavar="MODEL", help="Weighted curves, by this model's treatment.")
    ] = None,
    estimand: Estimand = None,
    min_events: Annotated[int, Option("--min-leaf", help="Fewest events in a step.")] = 20,
    subset: options.Subset = None,
    out: options.TableOut = None,
    as_json: options.AsJson = False,
) -> None:
    """Estimate Kaplan-Meier survival curves, or cumulative incidence, over all the sites."""
    from hedgerow.models.settings import checked
    from hedgerow.protocols.horizontal.incidence import IncidenceJob
    from hedgerow.protocols.horizontal.kaplan_meier import KaplanMeierJob
    from hedgerow.runtime.analyses import with_weights
    from hedgerow.runtime.jobs import on_subset

    if censored is not None and not competing:
        raise SettingError("--censored goes with --competing.")
    if out:
        options.check_output(out, [*where.inputs, propensity], CURVES)
    if study := where.load_study():
        label, event = label or study.only("label"), event or study.only("event")
        entry = entry or (study.only("entry") if study.only("label") else None)
    if not (label and event):
        raise SettingError("Give --label and --event, or a --study that declares one of each.")
    values = {"time": label, "event": event, "by": by, "entry": entry, "min_events": min_events}
    values |= {"censored": censored} if competing else {}
    job = checked(
        IncidenceJob if competing else KaplanMeierJob, values, {"min_events": "--min-leaf"}
    )
    job, models = with_weights(job, propensity, estimand), []
    if weighting := getattr(job, "weighting", None):
        by, models = weighting.treatment.name, [weighting.model]
    with where.open(job.text_columns(), models=models) as sites:
        curves = sites.run(on_subset(job, subset)).result
    if competing:
        fields = ["time", "incidence", "standard_error", "low", "high"]
        flat = [(g, cause, one) for g, causes in curves.items() for cause, one in causes.items()]
    else:
        fields = ["time", "at_risk", "events", "survival", "low", "high"]
        flat = [(group, None, curve) for group, curve in curves.items()]
    if as_json:
        print_json(curves)
    else:
        for group, cause, curve in flat:
            _print_curve(f"{by} = {group!r}" if by else "All rows", cause, curve, fields)
        for remark in flat[0][2].notes[:3] if weighting else ():
            print(remark)
        if not competing and (test := flat[0][2].log_rank):
            print(f"Log-rank test: {test}.")
    if out:
        groups, causes = zip(*((g, cause) for g, cause, one in flat for _ in one.time), strict=True)
        keys = ({"group": [*groups]} if by else {}) | ({"cause": [*causes]} if competing else {})
        steps = {f: [x for *_, curve in flat for x in getattr(curve, f)] for f in fields}
        save_columns(out, keys | steps)


def _print_curve(title: str, cause: str | None, curve: Any, fields: list[str]) -> None:
    steps = list(zip(*(getattr(curve, field) for field in fields), strict=True))
    shown = steps[:: -len(steps) // _SHOWN_STEPS][::-1]  # evenly, and always the last
    if cause is None:
        median = "not reached" if curve.median is None else f"{curve.median:,.12g}"
        about = f"{sum(curve.events):,} events, median survival {median}"
    else:
        about = f"cause {cause!r}"
    print(f"{title}: {about}. Steps shown: {len(shown)} of {len(steps):,}.")
    # The curve is right at that very time, so the time is not rounded.
    print_table(fields, [(f"{time:,.12g}", *rest) for time, *rest in shown])
