"""Time pgfsl beside its peers, check that the answers agree, and print Markdown tables.

    pip install '.[benchmark]'
    python benchmarks/speed [TABLE ...]

Run it on an idle Linux machine. `gcnconv` needs 16 GB of memory, and runs only if it is named.
"""

import os
from contextlib import chdir
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import after_encoding
import click
import commands
import encoding
import growth
import heads
import pipelines
import whole_commands
from measure import machine, print_table

from pgfsl.encoders.store import clear_cache

TABLES = {
    "inference": heads.inference,
    "training": heads.training,
    "prototypeformer": heads.prototypeformer,
    "episodes": pipelines.episodes,
    "encoding": encoding.encoding,
    "files": pipelines.from_files,
    "commands": commands.commands,
    "after-encoding": after_encoding.after_encoding,
    "whole-commands": whole_commands.whole_commands,
    "growth": growth.growth,
    "gcnconv": heads.gcnconv,
}


def measure(name: str) -> None:
    with TemporaryDirectory() as scratch, chdir(scratch):
        print_table(name, TABLES[name]())
    clear_cache(())


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
def main(tables: tuple[str, ...]) -> None:
    click.echo(machine())
    with TemporaryDirectory() as cache:  # shared, so that what is made once per model is kept
        os.environ["PGFSL_CACHE"] = cache
        for name in tables or list(TABLES)[:-1]:
            # A process each, since one that has used OpenVINO may crash later.
            process = get_context("fork").Process(target=measure, args=[name])
            process.start()
            process.join()
            if process.exitcode:
                raise click.ClickException(f"The table {name} failed.")


main()
