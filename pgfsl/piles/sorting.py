"""Copies or links images into folders. It never moves, changes or replaces a file."""

import filecmp
import os
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from pgfsl.classifier.answers import MIN_SCORE, UNFAMILIAR, UNSURE, Answer, doubt
from pgfsl.errors import InputError
from pgfsl.files import scratch_folder, writing
from pgfsl.progress import progress

MAX_NAME_BYTES = 200  # file systems allow 255
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.I)


def sort_into(
    answers: Iterable[Answer],
    folder: str | Path,
    *,
    link: bool = False,
    min_score: float = MIN_SCORE,
) -> dict[str, int]:
    """Puts each image in a folder named after its label, or in ``_unsure`` or ``_unfamiliar``.

    A name that is taken by another file gets a number. An image that is already there is left as
    it is, so the call may be repeated.

    Args:
        answers: From :meth:`FewShotClassifier.stream` on paths. Unreadable images are left out.
        folder: Where the class folders go. It may exist.
        link: If True, make symbolic links and not copies.
        min_score: An image with a lower score goes to ``_unsure``.

    Returns:
        The number of images by folder name.
    """
    answers = [answer for answer in answers if answer.error is None]
    names = folder_names({answer.top[0][0] for answer in answers})
    places = [doubt(answer, min_score) or names[answer.top[0][0]] for answer in answers]
    _place([answer.path for answer in answers], Path(folder).expanduser(), places, link)
    return dict(sorted(Counter(places).items()))


def copy_to(paths: Iterable[str | Path], folder: str | Path) -> list[Path]:
    """Copies images into one folder, from where a person can drag them into class folders.

    Args:
        paths: The image files.
        folder: It may exist. A name that is taken by another file gets a number.

    Returns:
        The path of each copy.
    """
    paths = list(paths)
    return _place(paths, Path(folder).expanduser(), [""] * len(paths), link=False)


def folder_names(labels: Iterable[str | int]) -> dict[str | int, str]:
    """A relative path for each label, safe on every system and distinct in any letter case."""

    def safe(part: str) -> str:
        part = _UNSAFE.sub("_", part.encode()[:MAX_NAME_BYTES].decode(errors="ignore")) or "_"
        return f"_{part}" if _WINDOWS_DEVICE.fullmatch(part) else part

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    wanted = {label: "/".join(map(safe, str(label).split("/", 2))) for label in labels}
    names, taken = {}, {UNSURE, UNFAMILIAR}
    for label in sorted(wanted, key=lambda label: (wanted[label] != str(label), label)):
        numbered = (wanted[label] + (f" ({i})" if i > 1 else "") for i in count(1))
        names[label] = next(name for name in numbered if key(name) not in taken)
        taken.add(key(names[label]))
    return names


def _place(paths: list, root: Path, places: list[str], link: bool) -> list[Path]:
    sources, targets = [Path(path) for path in paths], []
    if missing := next((source for source in sources if not source.is_file()), None):
        raise InputError(f"{missing} is not a file, and only files can be put in folders.")
    folders = {place: root / place for place in set(places)}
    for folder in folders.values():
        if not folder.resolve().is_relative_to(root.resolve()):
            raise InputError(f"{folder} is a link that leads out of {root}.")
    numbers: Counter[Path] = Counter()  # the last one tried for each name
    with (
        writing(root),
        scratch_folder(root) as scratch,
        progress("Sorting", len(sources), unit="image") as bar,
    ):
        partial = scratch / "image"  # so that a kill leaves no half of a photo
        for folder in folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        for source, place in zip(sources, places, strict=True):
            target, is_there = _free_name(source, folders[place] / source.name, numbers)
            if link and not is_there:
                target.symlink_to(source.absolute())
            elif not is_there:
                shutil.copy2(source, partial)
                partial.rename(target)
            targets.append(target)
            bar.update()
    return targets


def _free_name(source: Path, wanted: Path, numbers: Counter[Path]) -> tuple[Path, bool]:
    """The next name that is free or already holds this image, and whether it does."""
    while True:
        numbers[wanted] += 1
        stem = wanted.stem.encode(errors="surrogateescape")[:MAX_NAME_BYTES].decode(errors="ignore")
        target = wanted if numbers[wanted] == 1 else wanted.with_stem(f"{stem} ({numbers[wanted]})")
        if not os.path.lexists(target):
            return target, False
        if target.is_file() and filecmp.cmp(source, target, shallow=False):
            return target, True
