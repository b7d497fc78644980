"""`--help` under headings, for the commands that have too many options for one list."""

from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperGroup

_LONG_LIST = 20
_OPTIONS = {
    "What to train": "--model --task --seed --study --subset",
    "Columns": "--label --positive --event --drop --categorical --weight --balance-classes "
    "--person",
    "Rows held back": "--validation --patience",
    "Sites from files": "--site-column --transport --policy --dask",
    "How files are written": "--encoding --decimal --day-first --month-first --sheet --missing",
    "Real sites": "--federation --key --listen --wait --allow-dropouts",
    "Several kinds of model": "--min-leaf --learning-rate --l1 --l2 --max-iter --batch-size",
    "Boosting, forests and trees": "--trees --depth --bins --column-share --strategy",
    "Boosting": "--loss --subsample --trees-per-round --increasing --decreasing",
    "Forests and trees": "--criterion --combine --keep-trees",
    "Linear models": "--solver --offset --stratify --entry",
    "k-means": "--clusters --starts --scale",
    "SVMs": "--kernel --cost --gamma --components --tube",
    "Perceptrons": "--hidden --activation",
    "Sites with different columns": (
        "--id --label-site --protocol --gradient-sampling --share-first-tree --mechanism"
    ),
    "Differential privacy": (
        "--epsilon --schema --delta --max-rows-per-person --site-epsilon --honest-sites"
    ),
}
_COMMANDS = {
    "Try it": "demo compare audit",
    "Make a model, and use it": "train predict evaluate summary rules export open forest score",
    "Describe the data": "stats survival schema",
    "Run real sites": "keygen site check ledger verify-log nvflare",
}
_LONGEST_SUMMARY = 200


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {
            its.opts[0]: record
            for its in sorted(self.get_params(ctx), key=lambda its: its.param_type_name)
            if (record := its.get_help_record(ctx))
        }
        if len(records) < _LONG_LIST:
            super().format_options(ctx, formatter)
        else:
            _write(formatter, records, _OPTIONS)


class Commands(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {
            name: (name, command.get_short_help_str(_LONGEST_SUMMARY))
            for name, command in self.commands.items()
        }
        records |= {its.opts[0]: its.get_help_record(ctx) for its in self.get_params(ctx)}  # type: ignore[misc]
        _write(formatter, records, _COMMANDS)


def _write(formatter: Any, records: dict[str, Any], headings: Mapping[str, str]) -> None:
    """Whatever no heading claims comes first."""
    sections = {
        heading: [records.pop(name) for name in names.split() if name in records]
        for heading, names in headings.items()
    }
    for heading, rows in ({"Options": list(records.values())} | sections).items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows)
