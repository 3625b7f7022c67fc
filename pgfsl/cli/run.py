"""``pgfsl run`` and ``pgfsl eval``."""

from functools import partial
from typing import Any

import click

from pgfsl.cli.params import given, json_option, params, show
from pgfsl.experiments.report import report
from pgfsl.methods.registry import list_methods, method_options, method_summary
from pgfsl.training.config import GROUPS, DataOptions, EncoderOptions, Protocol, Runtime


class _Methods(click.Group):
    """A command for each registered method, with that method's options first."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list_methods()

    def get_command(self, ctx: click.Context, name: str) -> click.Command:
        options = method_options(name)
        command = click.Command(
            name,
            callback=partial(_run, name),
            help=method_summary(name),
            params=[*params(options, *GROUPS, Runtime, defaults=options.defaults({}))],
        )
        for add in (
            click.option("--out", metavar="DIR", help="The run folder; an unfinished one resumes."),
            click.option("--overwrite", is_flag=True, help="Replace that folder's run on success."),
            click.option("--figures/--no-figures", default=True, help="Save figures there."),
            json_option,
        ):
            add(command)
        return command


@click.group(cls=_Methods, subcommand_metavar="METHOD [OPTIONS]")
def run() -> None:
    """Train a method and test it beside its baselines."""


def _run(method: str, /, as_json: bool, **settings: Any) -> None:
    from pgfsl import experiments

    show(experiments.run(method, **given(settings)), report, as_json)


@click.command(
    "eval",
    params=[
        *params(DataOptions, Protocol, show_defaults=False),
        *(p for p in params(EncoderOptions, show_defaults=False) if p.name == "precision"),
        *(p for p in params(Runtime) if p.name != "workers"),
    ],
)
@click.argument("folder", metavar="RUN_DIR")
@json_option
def eval(folder: str, as_json: bool, **settings: Any) -> None:
    """Test a saved run on any data.

    Options that are left out keep the run's values. New data that has no split of its own is
    tested whole.
    """
    from pgfsl import experiments

    show(experiments.evaluate_run(folder, **given(settings)), report, as_json)
