"""The commands, and how failures reach the user.

Commands import the rest of Hedgerow only when they run, so that `--help` is instant.
"""

import copy
import io
import logging
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from typing import Annotated, Any, ClassVar

import typer

from hedgerow.cli import (
    apply,
    balance,
    describe,
    drift,
    flare,
    forest,
    report,
    score,
    screen,
    serve,
    sites,
    stats,
    studies,
    summary,
    survival,
    train,
    validate,
)
from hedgerow.cli.display import Escaping
from hedgerow.cli.parsing import HeadedGroup
from hedgerow.cli.request import TrainingCommand
from hedgerow.errors import HedgerowError, explained


class Commands(HeadedGroup):
    headings: ClassVar = {
        "Try it": "demo compare audit",
        "Make a model, and use it": "train predict summary lrtest rules export open forest score",
        "Validate it": "evaluate leave-site-out recalibrate drift report",
        "Describe the data": "stats survival balance overlap screen schema",
        "Run real sites": "keygen site serve check ledger verify-log nvflare",
    }


app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(studies.demo)
app.command(cls=TrainingCommand)(studies.compare)
app.command(cls=TrainingCommand)(studies.audit)
app.command(cls=TrainingCommand)(train.train)
app.command()(apply.predict)
app.command()(serve.serve)
app.command()(validate.evaluate)
app.command("leave-site-out", cls=TrainingCommand)(validate.leave_site_out)
app.command()(validate.recalibrate)
app.command()(drift.drift)
app.command()(report.report)
app.command()(apply.export)
app.command()(apply.rules)
app.command("open")(apply.open_model)
app.command()(summary.summary)
app.command()(summary.lrtest)
app.command()(stats.stats)
app.command()(survival.survival)
app.command()(balance.balance)
app.command()(describe.schema)
app.command()(screen.overlap)
app.command()(screen.screen)
app.command()(sites.ledger)
app.command()(sites.keygen)
app.command()(sites.site)
app.command(
    "check",
    cls=TrainingCommand,
    help="Ask the sites whether they would do a job, and train nothing.",
)(train.train)
app.command("verify-log")(sites.verify_log)
app.add_typer(forest.app, name="forest")
app.add_typer(score.app, name="score")
app.add_typer(flare.app, name="nvflare")


def _show_version(wanted: bool) -> None:
    if wanted:
        from hedgerow import __version__

        print(__version__)
        raise typer.Exit


@app.callback()
def _hedgerow(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train models across organisations on tables that they may not share."""


def _listing() -> typer.Typer:
    """The program without its commands' options, which are slow to build and not listed."""
    listing = copy.copy(app)
    listing.registered_commands = []
    for info in app.registered_commands:
        assert info.callback
        name, text = info.name or info.callback.__name__, info.help or info.callback.__doc__
        listing.command(name, help=text)(lambda: None)
    return listing


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name that the terminal lacks is no failure
    streams: list[Any] = [Escaping(sys.stdout), Escaping(sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        logging.basicConfig(format="%(message)s")
        warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
        try:
            (_listing() if sys.argv[1:] == ["--help"] else app)(prog_name="hedgerow")
        except (HedgerowError, OSError) as error:
            sys.exit(f"Error: {explained(error)}")
        except MemoryError:
            sys.exit(
                "Error: This machine ran out of memory. Use fewer columns, or a smaller model."
            )
