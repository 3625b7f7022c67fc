"""The classifier's commands on a small folder, from the start of Python, beside plain.py."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import plain
from measure import Row, row, time_and_memory
from pipelines import write_images

from pgfsl.encoders.store import clear_cache

COMMANDS = {
    "suggest photos -n 4": "suggest photos",
    "audit photos": "audit photos",
    "fit examples --unlabelled photos -o learned": "fit examples photos",
    "edit classifier --add photos -o edited": "edit photos",
    "predict classifier photos --transductive": "transductive photos",
    "predict classifier photos --sort-into sorted": "sort photos",
    "predict classifier photos --report page.html": "report photos",
    "eval classifier --data photos": "eval photos",
}


def whole_commands(photos_per_class: int = 10) -> Iterator[Row]:
    """Four classes of three examples, and 40 photos that the cache has never seen. One run each."""
    write_images("photos", 4, 3 + photos_per_class, (640, 480), ".jpg")
    for path in sorted(Path("photos").glob("*/00[012].jpg")):
        (folder := "examples" / path.parent.relative_to("photos")).mkdir(
            parents=True, exist_ok=True
        )
        shutil.move(path, folder)
    time_and_memory("-m", "pgfsl", "fit", "examples", "-o", "classifier")
    for ours, peer in COMMANDS.items():
        clear_cache(())
        sides = ["-m", "pgfsl", *ours.split()], [plain.__file__, *peer.split()]
        yield row(f"`{ours}`", *zip(*(time_and_memory(*words) for words in sides), strict=True))
