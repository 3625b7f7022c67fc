"""The classifier's commands as a plain script of timm, open_clip and scikit-learn.

    python benchmarks/speed/plain.py COMMAND FOLDER [PILE]

It imports nothing of pgfsl, and each job only what it needs. `fit` leaves a classifier in the
working directory for the later commands.
"""

import base64
import io
import pickle
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SAVED = Path("plain.pickle")


def fastest_dtype() -> Any:
    import torch

    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def models() -> tuple[list[Any], list[Any]]:
    """The default classifier's two encoders, and their transforms."""
    import open_clip
    import timm

    dino = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224)
    config = timm.data.resolve_model_data_config(dino) | {"input_size": (3, 224, 224)}
    clip, _, clip_transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    return [dino.eval(), clip.visual.eval()], [timm.data.create_transform(**config), clip_transform]


def encode(paths: list[Path]) -> np.ndarray:
    """Both encoders' unit vectors, in batches, in bf16 where that is faster."""
    import torch
    from torch.nn.functional import normalize

    (networks, transforms), dtype, rows = models(), fastest_dtype(), []
    networks = [network.to(dtype) for network in networks]
    for start in range(0, len(paths), 16):
        images = [Image.open(path).convert("RGB") for path in paths[start : start + 16]]
        batches = [torch.stack([*map(transform, images)]).to(dtype) for transform in transforms]
        with torch.inference_mode():
            tokens = [
                model(pixels).float() for model, pixels in zip(networks, batches, strict=True)
            ]
        rows.append(torch.cat([normalize(x) for x in tokens], 1))
    return torch.cat(rows).numpy()


def regression() -> Any:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=10, max_iter=1000)


def suggest(x: np.ndarray, n: int) -> np.ndarray:
    """The images nearest to the centres of k-means."""
    from sklearn.cluster import KMeans

    return KMeans(n, random_state=0).fit_transform(x).argmin(0)


def left_out(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each example's label by cross-validation, for an audit or an estimate of the accuracy."""
    from sklearn.model_selection import cross_val_predict

    return cross_val_predict(regression(), x, y, cv=min(5, np.bincount(y).min()))


def fit(x: np.ndarray, y: np.ndarray) -> tuple[Any, float]:
    """A classifier, and an estimate of its accuracy."""
    return regression().fit(x, y), np.mean(left_out(x, y) == y)


def spread(x: np.ndarray, y: np.ndarray, pile: np.ndarray) -> np.ndarray:
    """The pile's labels, spread from the examples over a graph of nearest neighbours."""
    from sklearn.semi_supervised import LabelSpreading

    labels = np.concatenate([y, np.full(len(pile), -1)])
    return LabelSpreading("knn").fit(np.concatenate([x, pile]), labels).transduction_[len(y) :]


def fit_with_pile(x: np.ndarray, y: np.ndarray, pile: np.ndarray) -> tuple[Any, float]:
    """`fit`, on the examples and on the pile with its spread labels."""
    labels = np.concatenate([y, spread(x, y, pile)])
    return regression().fit(np.concatenate([x, pile]), labels), np.mean(left_out(x, y) == y)


def sort_into(paths: list[Path], labels: np.ndarray, folder: Path) -> None:
    for path, label in zip(paths, labels, strict=True):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, folder / str(label))


def report(paths: list[Path], labels: np.ndarray, x: np.ndarray, page: Path) -> None:
    """Thumbnails of 2,000 images and a t-SNE map of 1,000, with pgfsl's sizes and steps."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    points = PCA(min(len(x), 30), random_state=0).fit_transform(x[:1000])
    places = TSNE(perplexity=min(30, len(points) / 4), max_iter=500).fit_transform(points)
    parts = ["<svg>", *(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="1"/>' for x, y in places), "</svg>"]
    for label, path in sorted(zip(labels[:2000], paths, strict=False)):
        (image := Image.open(path)).thumbnail((112, 112))
        image.save(file := io.BytesIO(), "JPEG", quality=70)
        data = base64.b64encode(file.getvalue()).decode()
        parts.append(f'<img title="{label}" src="data:image/jpeg;base64,{data}">')
    page.write_text("\n".join(parts))


def main(command: str, *folders: str) -> None:
    paths, *more = (sorted(Path(folder).rglob("*.jpg")) for folder in folders)
    x, pile = np.split(encode([*paths, *(more[0] if more else ())]), [len(paths)])
    y = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    if command == "suggest":
        print([paths[i] for i in suggest(x, 4)])
    elif command == "audit":
        print([paths[i] for i in np.flatnonzero(left_out(x, y) != y)])
    elif command == "fit":
        SAVED.write_bytes(pickle.dumps((fit_with_pile(x, y, pile)[0], x, y)))
    else:
        classifier, *examples = pickle.loads(SAVED.read_bytes())
        if command == "edit":
            fitted = fit(*(np.concatenate(both) for both in zip(examples, (x, y), strict=True)))
            Path("edited.pickle").write_bytes(pickle.dumps(fitted))
            return
        labels = spread(*examples, x) if command == "transductive" else classifier.predict(x)
        print(np.mean(labels == y) if command == "eval" else labels)
        if command == "sort":
            sort_into(paths, labels, Path("plain-sorted"))
        elif command == "report":
            report(paths, labels, x, Path("plain.html"))


if __name__ == "__main__":
    main(*sys.argv[1:])
