"""``pgfsl pretrain``."""

from typing import Any

import click

from pgfsl.cli.params import given, json_option, params, show
from pgfsl.training.config import Runtime
from pgfsl.training.pretrain.config import GROUPS, Loading


@click.command(
    params=[*params(*GROUPS, Loading), *(p for p in params(Runtime) if p.name != "explicit_edges")]
)
@click.option("--out", metavar="DIR", help="The output folder; an unfinished one resumes.")
@click.option("--overwrite", is_flag=True, help="Replace the backbone in that folder.")
@json_option
def pretrain(as_json: bool, **settings: Any) -> None:
    """Train a backbone from scratch on the training classes.

    The output folder goes straight into `pgfsl run METHOD --backbone DIR`.
    """
    from pgfsl.training.pretrain import pretrain

    show(pretrain(**given(settings)), _in_words, as_json)


def _in_words(result: dict[str, Any]) -> str:
    data, model, history = result["data"], result["model"], result["history"]
    lines = [
        f"Data      {data['name']}, train split: {data['classes']} classes, "
        f"{data['images']:,} images",
        f"Model     {model['parameters']:,} parameters; at {model['image_size']} px, "
        f"{model['patches']} patches of {model['channels']} channels",
        f"Training  {result['objective']}, {len(history)} epoch(s)",
    ]
    for row in history[:1] + history[1:][-1:]:
        figures = (f"{k.replace('_', ' ')} {v:.2f}" for k, v in row.items() if k != "epoch")
        lines.append(f"  Epoch {row['epoch']}: {', '.join(figures)}")
    lines += [f"Note: {note}" for note in result["notes"]]
    return "\n".join([*lines, f"Backbone: {result['backbone']}"])
