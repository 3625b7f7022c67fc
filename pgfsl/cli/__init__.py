"""The ``pgfsl`` command. Its modules parse, call the library and print, and load no torch."""

import atexit
import gc
import io
import runpy
import sys
from importlib import import_module
from typing import Any

import click

from pgfsl import __version__
from pgfsl.errors import InputError

COMMANDS = {  # each command's module
    "run": "run",
    "eval": "classify",
    "study": "study",
    "pretrain": "pretrain",
    "train-pilenet": "train_pilenet",
    "suggest": "piles",
    "fit": "classify",
    "edit": "classify",
    "audit": "piles",
    "predict": "classify",
    "explain": "classify",
    "export": "export",
    "data": "data",
    "cache": "cache",
}


class _Root(click.Group):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Runs as the whole process. Collecting garbage among all that torch and timm import frees
        nothing and takes over a second, so it is done rarely, and not at exit.
        """
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        atexit.register(gc.freeze)
        return super().__call__(*args, **keywords)

    def main(self, *args: Any, **keywords: Any) -> Any:
        # A name may have letters that the output's encoding lacks, or bytes that are not UTF-8.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        return super().main(*args, **keywords)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        return getattr(import_module(f"pgfsl.cli.{COMMANDS[name]}"), name.replace("-", "_"))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="pgfsl")
@click.option(
    "--plugin",
    type=click.Path(exists=True, dir_okay=False),
    multiple=True,
    help="Run this Python file first, so that it can register methods.",
)
def main(plugin: tuple[str, ...]) -> None:
    """Few-shot image classification on PyTorch Geometric."""
    for path in plugin:
        runpy.run_path(path)
