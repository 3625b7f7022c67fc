"""``pgfsl fit``, ``edit``, ``predict`` and ``explain``, and ``eval`` of a classifier."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pgfsl.classifier.answers import (
    MIN_SCORE,
    REPORT_START,
    Answer,
    describe,
    printable,
    write_json,
    write_rows,
    write_table,
)
from pgfsl.classifier.options import RUNTIME, TABLE_OPTIONS, Parameters, holds_examples
from pgfsl.cli import run
from pgfsl.cli.classifier_params import (
    EXISTING,
    FILE,
    FOLDER,
    check_picture,
    classifier_params,
    descriptions,
    image_paths,
    learning_params,
    open_source,
    pairs,
    print_notes,
    repeated,
    source_argument,
    table_params,
)
from pgfsl.cli.params import given, json_option, params, show
from pgfsl.cli.sharing import share_encoding
from pgfsl.errors import InputError, some
from pgfsl.export.format import is_onnx
from pgfsl.files import check_output

if TYPE_CHECKING:
    from pgfsl.classifier.folders import Opened

SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)
PICTURES_HELP = "Put a thumbnail of each example in the file, for `explain` on other machines."


@click.command(params=[*learning_params(), *classifier_params()])
@click.argument("folder", type=EXISTING, required=False)
@click.option("-o", "--out", type=FILE, required=True, help="Where to save the classifier.")
@click.option("--embed-pictures", is_flag=True, help=PICTURES_HELP)
@json_option
def fit(
    folder: Path | None,
    out: Path,
    unlabelled: tuple[str, ...],
    name_only: tuple[str, ...],
    describe: tuple[str, ...],
    embed_pictures: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Make a classifier from a folder of class folders.

    FOLDER may also be a table of paths and labels, or left out if every class is a --class. Prints
    a leave-one-out estimate of the accuracy, and the accuracy on any val or test split.
    """
    if not (folder or name_only):
        raise click.UsageError("Give a FOLDER of class folders, or name the classes with --class.")
    if folder and not holds_examples(folder):
        raise InputError(f"{folder} is not a folder of class folders or a table of labels.")
    check_output(out, "classifier")
    settings |= {"class_names": descriptions(describe)}
    pile = image_paths(unlabelled) if unlabelled else None
    share_encoding(folder, settings, pile or (), held_out=True)
    opened = open_source(folder, settings, name_only=name_only, unlabelled=pile, test=True)
    _save(opened, out, embed_pictures, as_json)


@click.command(
    params=[
        repeated("--add", "add", "FOLDER", "Add the examples of class folders or a table."),
        repeated("--remove", "remove", "IMAGE", "Remove an example: its file, or LABEL/NAME."),
        repeated("--remove-class", "remove_class", "LABEL", "Remove a class."),
        repeated("--relabel", "relabel", "IMAGE=LABEL", "Give an example another label."),
        repeated("--rename", "rename", "OLD=NEW", "Rename a class, or merge it into another."),
        *learning_params(),
        *table_params(),
        *(param for param in params(Parameters) if param.name in ("precision", "device")),
    ]
)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--forget-unlabelled", is_flag=True, help="Drop the earlier unlabelled images.")
@click.option("--embed-pictures/--no-embed-pictures", default=None, help=PICTURES_HELP)
@click.option("-o", "--out", type=FILE, help="Where to save the result, if not in FILE.")
@json_option
def edit(
    file: Path, out: Path | None, embed_pictures: bool | None, as_json: bool, **asked: Any
) -> None:
    """Change a saved classifier, without its original examples.

    It removes first, then relabels, renames and adds. If any step fails, nothing is saved.
    """
    if not given(asked) and embed_pictures is None:
        raise click.UsageError("Say what to change.")
    check_output(out or file, "classifier")
    relabel = [text.rpartition("=")[::2] for text in asked["relabel"] if pairs("--relabel", [text])]
    rename, described = dict(pairs("--rename", asked["rename"])), descriptions(asked["describe"])
    pile = image_paths(asked["unlabelled"]) if asked["unlabelled"] else None
    from pgfsl.classifier import editing, storage
    from pgfsl.classifier.folders import Opened, add_listing, read_labelled
    from pgfsl.classifier.unlabelled import Pile

    model, parameters = storage.load(file, given({key: asked[key] for key in RUNTIME[1:]}))
    if given(asked):
        model = replace(model, pile=Pile()) if asked["forget_unlabelled"] else model
        model = editing.remove(model, asked["remove"], asked["remove_class"])
        model = editing.relabel(model, [pair[0] for pair in relabel], [pair[1] for pair in relabel])
        model, table = editing.rename(model, rename), {key: asked[key] for key in TABLE_OPTIONS}
        for source in asked["add"]:
            model, _ = add_listing(model, read_labelled(Path(source), table))
        model = model.add((), (), described, asked["name_only"], pile).refit()
    print_notes(model.notes)
    _save(Opened(model, parameters), out or file, embed_pictures, as_json)


def _save(opened: "Opened", out: Path, pictures: bool | None, as_json: bool) -> None:
    from pgfsl.classifier.storage import save

    model, held_out = opened.model, opened.held_out
    save(out, model, opened.params, pictures)
    result = {"file": str(out), **model.summary(), **asdict(model.estimate)}
    result["held_out"] = {split: asdict(evaluation) for split, evaluation in held_out.items()}
    lines = [describe(result), str(model.estimate)]
    for split, evaluation in held_out.items():
        lines += [
            f"Accuracy on {split}: {evaluation.headline()}",
            *map(printable, evaluation.notes),
        ]
    show(result, lambda _: "\n".join([*lines, f"Saved to {printable(out)}"]), as_json)


@click.command(params=classifier_params())
@source_argument
@click.argument("images", metavar="IMAGES_OR_FOLDERS...", nargs=-1, required=True)
@click.option("--top-k", type=click.IntRange(min=1), default=1, help="Classes to give an image.")
@click.option("--coverage", type=SHARE, help="Give label sets, of which this share is right.")
@click.option("--reject", is_flag=True, help='Answer "none of these" for an unfamiliar image.')
@click.option(
    "--max-strangeness",
    type=click.FloatRange(min=0, min_open=True),
    default=1.0,
    show_default=True,
    help="An image is unfamiliar above this. Lower it to mark more.",
)
@click.option("--sort-into", metavar="DIR", type=FOLDER, help="Copy the images into class folders.")
@click.option("--link", is_flag=True, help="With --sort-into, make symbolic links.")
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    default=MIN_SCORE,
    show_default=True,
    help="An image is unsure below this, when sorting and in the report.",
)
@click.option("--report", metavar="PAGE.html", type=FILE, help="Write contact sheets and a map.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV on standard output.")
def predict(
    source: Path,
    images: tuple[str, ...],
    top_k: int,
    coverage: float | None,
    reject: bool,
    max_strangeness: float,
    sort_into: Path | None,
    link: bool,
    min_score: float,
    report: Path | None,
    as_json: bool,
    as_csv: bool,
    **settings: Any,
) -> None:
    """Label images, with a saved classifier, an exported model or a folder of class folders.

    An unreadable image is reported, the others are answered, and the exit status is 1.
    """
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    if link and not sort_into:
        raise click.UsageError("--link needs --sort-into.")
    if sort_into and sort_into.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{sort_into} lies among the examples; sort into another folder.")
    if report:
        check_output(report, "report", starts_with=REPORT_START)
    paths = image_paths(images, output=sort_into)
    share_encoding(source, settings, paths)
    limits: Any = {"top_k": top_k, "reject": reject, "max_strangeness": max_strangeness}
    model: Any
    if is_onnx(source):
        if extra := given(settings | {"coverage": coverage, "report": report}):
            flags = some(f"--{name.replace('_', '-')}" for name in extra)
            raise InputError(f"{source} is an exported model; {flags} needs the classifier itself.")
        from pgfsl.export.running import FEW_IMAGES, ExportedClassifier

        model = ExportedClassifier(source, optimize=len(paths) > FEW_IMAGES)
        answers = model.stream(paths, **limits)
    else:
        model = open_source(source, settings).model
        from pgfsl.classifier import inference

        answers = inference.answers(model, paths, **limits, coverage=coverage)
    kept, unread = [], []
    first = next(answers)  # so that nothing is printed if the models do not load

    def readable() -> Iterator[Answer]:
        for answer in chain([first], answers):
            if sort_into or report:
                kept.append(answer)
            if answer.error is None:
                yield answer
                sys.stdout.flush()
            else:
                unread.append(answer.path)
                click.echo(printable(answer.error), err=True)

    if as_json:
        write_json(sys.stdout, readable())
    elif as_csv:
        write_rows(sys.stdout, readable(), min(top_k, len(model.classes)), coverage is not None)
    else:
        write_table(sys.stdout, readable(), paths, model.classes)
    if sort_into:
        _sort(kept, sort_into, link, min_score)
    if report:
        from pgfsl.piles import write_report

        write_report(report, paths, kept, model, min_score=min_score)
        click.echo(printable(f"Report saved to {report}"), err=True)
    if unread:
        raise click.ClickException(f"{len(unread):,} of {len(paths):,} images could not be read.")


def _sort(answers: list[Answer], folder: Path, link: bool, min_score: float) -> None:
    from pgfsl.piles import sort_into

    if folder.is_dir() and any(folder.iterdir()):
        print_notes([f"What {folder} already holds stays, also where an answer has changed."])
    counts = sort_into(answers, folder, link=link, min_score=min_score)
    listed = some((f"{name} {count:,}" for name, count in counts.items()), 12)
    click.echo(printable(f"Sorted into {folder}: {listed}"), err=True)


@click.command(params=classifier_params("transductive"))
@source_argument
@click.argument("image", type=click.Path(exists=True, dir_okay=False))
@click.option("-o", "--out", type=FILE, required=True, help="The figure: .png, .jpg, .pdf or .svg.")
@click.option("--top-k", type=click.IntRange(1, 10), default=3, help="Classes to show.")
@click.option("--examples", type=EXISTING, help="Where the examples are, if they have moved.")
def explain(
    source: Path, image: str, out: Path, top_k: int, examples: Path | None, **settings: Any
) -> None:
    """Draw which patches of an image match which patches of the examples."""
    if out.resolve() == Path(image).resolve() or source.resolve() in out.resolve().parents[1:]:
        raise InputError(f"{out} is the image or lies among the examples; write elsewhere.")
    check_picture(out)
    model = open_source(source, settings).model
    from pgfsl.classifier.explain import explain

    explanation = explain(model, image, top_k, examples)
    explanation.save(out)
    click.echo(f"{explanation}\nSaved to {printable(out)}")


@click.command("eval", params=[p for p in run.eval.params if p.name != "folder"])
@click.argument("folder", metavar="RUN_DIR_OR_FILE")
@click.option("--transductive", is_flag=True, help="A classifier takes all the images together.")
@click.option("--figure", type=FILE, help="Where to save a classifier's confusion matrix.")
@click.pass_context
def eval(ctx: click.Context, folder: str, figure: Path | None, as_json: bool, **asked: Any) -> None:
    """Test a saved run on any data, or a saved classifier on labelled images.

    For a run, options that are left out keep the run's values, and new data that has no split of
    its own is tested whole. A classifier is tested on --data, or on its test split if it has one.
    """
    if not Path(folder).is_file():
        if asked.pop("transductive") or figure:
            raise InputError(
                f"--transductive and --figure need a classifier, and {folder} is none."
            )
        return ctx.invoke(run.eval.callback, folder=folder, as_json=as_json, **asked)  # type: ignore[arg-type]
    asked = given(asked)
    if extra := asked.keys() - {"data", "split", *RUNTIME, *TABLE_OPTIONS}:
        raise InputError(
            f"{folder} is a file, and only a run's folder takes {some(sorted(extra))}."
        )
    if "data" not in asked:
        raise click.UsageError("Give the labelled images to test on, with --data.")
    if figure:
        check_picture(figure)
    from pgfsl.classifier.folders import evaluate_file

    evaluation = evaluate_file(
        Path(folder), Path(asked.pop("data")), asked.pop("split", None), asked
    )
    if figure:
        from pgfsl.plot import save

        save(evaluation.figure(), figure)
    show(asdict(evaluation), lambda _: str(evaluation), as_json)
