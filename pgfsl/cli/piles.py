"""``pgfsl suggest`` and ``pgfsl audit``."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pgfsl.classifier.answers import printable
from pgfsl.classifier.options import holds_examples
from pgfsl.cli.classifier_params import (
    EXISTING,
    FOLDER,
    classifier_params,
    image_paths,
    open_source,
    parse_settings,
    print_notes,
    source_argument,
)
from pgfsl.cli.params import json_option, show
from pgfsl.cli.sharing import share_encoding


@click.command(params=classifier_params("transductive"))
@click.argument("pile", metavar="PILE...", nargs=-1, required=True)
@click.option("-n", type=click.IntRange(1, 2500), required=True, help="How many images to pick.")
@click.option("--known", type=EXISTING, help="A classifier or labelled folder: what is known.")
@click.option("--copy-to", metavar="DIR", type=FOLDER, help="Copy the picked images there.")
@json_option
def suggest(
    pile: tuple[str, ...],
    n: int,
    known: Path | None,
    copy_to: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Pick the images of a pile that are most worth labelling, best first."""
    paths = image_paths(pile, output=copy_to)
    share_encoding(known, settings, paths)
    model = open_source(known, settings).model if known else _unfitted(parse_settings(settings))
    from pgfsl import piles

    rows = [asdict(suggestion) for suggestion in piles.suggest(paths, n, model)]
    if copy_to:
        copies = piles.copy_to([row["path"] for row in rows], copy_to)
        rows = [row | {"copy": str(copy)} for row, copy in zip(rows, copies, strict=True)]
        click.echo(printable(f"Copied to {copy_to}: drag them into class folders there."), err=True)
    if len(rows) < n:
        print_notes([f"The pile has only {len(rows):,} distinct images that are not labelled."])

    def remark(row: dict[str, Any]) -> str:
        return "unfamiliar: perhaps a new class" if row["unfamiliar"] else f"like {row['guess']}"

    cells = [[row["path"], f"{row['covers']:,}", remark(row) if known else ""] for row in rows]
    show(rows, lambda _: _table(["path", "covers", ""], cells), as_json)


@click.command(params=classifier_params("transductive"))
@source_argument
@json_option
def audit(source: Path, as_json: bool, **settings: Any) -> None:
    """Name the labelled images that are probably mislabelled, junk or copies.

    The most suspect come first. All the splits of a folder or table are read.
    """
    share_encoding(source, settings, held_out=True)
    if holds_examples(source):
        settings = parse_settings(settings)
        from pgfsl.classifier.folders import labels_of, read_labelled, split_settings

        table, params = split_settings(settings)
        listing = read_labelled(source, table)
        print_notes(listing.notes)
        given: Any = listing.items.images, labels_of(listing.items), _unfitted(params)
    else:
        given = None, None, open_source(source, settings).model
    from pgfsl import piles

    rows = [asdict(suspect) for suspect in piles.audit(*given)]

    def remark(row: dict[str, Any]) -> str:
        parts = [] if row["suggested"] is None else [f"likelier {row['suggested']}"]
        return ", ".join(parts + ([f"a copy of {row['copy_of']}"] if row["copy_of"] else []))

    cells = [
        [r["path"], r["label"], r["problem"], f"{r['suspicion']:.2f}", remark(r)] for r in rows
    ]
    header = ["path", "label", "problem", "suspicion", ""]
    show(rows, lambda _: _table(header, cells) if rows else "Nothing is suspect.", as_json)


def _unfitted(params: dict[str, Any]) -> Any:
    from pgfsl.classifier.model import Model
    from pgfsl.classifier.pipeline import Pipeline

    return Model(Pipeline.from_params(params))


def _table(header: list[str], rows: list[list[Any]]) -> str:
    cells = [list(map(printable, row)) for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
