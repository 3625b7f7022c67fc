"""Whole commands, from the start of Python."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from measure import Row, best_times, row, time_and_memory
from pipelines import write_images

from pgfsl import FewShotClassifier
from pgfsl.methods.options import DINOV2_S

LOAD_MODELS = f"""
import open_clip, timm, torch
timm.create_model("{DINOV2_S}", pretrained=True, img_size=224)
open_clip.create_model("ViT-B-32-quickgelu", "openai")
"""


def python(*words: str, status: int = 0) -> str:
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


def commands() -> Iterator[Row]:
    FewShotClassifier.open(write_images("photos", 3, 2, (640, 480), ".jpg")).save("classifier")
    image = "photos/class1/000.jpg"
    python("-m", "pgfsl", "export", "classifier", "-o", "model.onnx")
    for file in ("classifier", "model.onnx"):
        assert " class1 " in python("-m", "pgfsl", "predict", file, image)
    for label, status, peer in [
        (f"predict classifier {image}", 0, LOAD_MODELS),
        (f"predict model.onnx {image}", 0, LOAD_MODELS),
        ("--help", 0, "import torch_geometric"),
        ("run patsiml --norm row", 2, "import torch_geometric"),
    ]:
        sides = ["-m", "pgfsl", *label.split()], ["-c", peer]
        times = best_times(partial(python, *sides[0], status=status), partial(python, *sides[1]))
        memory = [
            time_and_memory(*words, status=n)[1]
            for words, n in zip(sides, (status, 0), strict=True)
        ]
        yield row(f"`pgfsl {label}`", times, memory)
