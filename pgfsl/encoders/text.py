"""Class names as vectors: CLIP, SBERT or GloVe."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.func import functional_call
from torch.nn.functional import normalize
from xxhash import xxh3_128

from pgfsl.encoders.clip_models import build_text_tower, find_clip
from pgfsl.encoders.hub import cached_file, fetching
from pgfsl.encoders.kept import kept
from pgfsl.encoders.names import HUB, parse_name
from pgfsl.errors import InputError, some
from pgfsl.lazy import import_extra
from pgfsl.methods.options import CLIP_B32

EXTRACTORS = {
    "clip": CLIP_B32,
    "sbert": "sentence-transformers/all-mpnet-base-v2",
    "glove": "sentence-transformers/average_word_embeddings_glove.6B.300d",
}
CLIP_PROMPT = "A photo of a {}"
POOLING_FILE = "1_Pooling/config.json"  # sentence-transformers downloads it after the weights


def encode_names(
    names: Sequence[str], extractor: str = "clip", prompts: Sequence[str] = ()
) -> np.ndarray:
    """Embeds class names.

    Args:
        names: Readable names, such as ``"red fox"``.
        extractor: ``clip``, ``sbert`` or ``glove``; an open_clip model, named as a backbone is; a
            sentence-transformers ``OWNER/MODEL``; or a text file of word vectors.
        prompts: Templates in which ``{}`` stands for the name; their embeddings are averaged.
            By default CLIP reads "A photo of a {}", and the others the bare name.

    Returns:
        A unit vector for each name, ``[names, width]``.

    Example:
        >>> encode_names(["red fox", "hen"]).shape
        (2, 512)
    """
    if without := [prompt for prompt in prompts if "{}" not in prompt]:
        raise InputError(f"The prompt {without[0]!r} needs {{}} where the class name goes.")
    model = EXTRACTORS.get(extractor, extractor)
    embed: Callable[[str, list[str]], torch.Tensor]
    if Path(model).is_file():
        embed, default = _word_vectors, "{}"
    elif Path(model).suffix.lower() in (".txt", ".vec"):
        raise InputError(f"There is no word vectors file {model}.")
    elif "/" in model and ":" not in model[2:] and not model.startswith("ViT-"):
        embed, default = _sentence_model, "{}"
    elif model == CLIP_B32:
        embed, default = _kept_clip, CLIP_PROMPT
    else:
        embed, default = _clip, CLIP_PROMPT
    texts = [prompt.replace("{}", name) for name in names for prompt in prompts or [default]]
    vectors = normalize(embed(model, texts).float(), dim=-1).unflatten(0, (len(names), -1)).mean(1)
    if unknown := [name for name, vector in zip(names, vectors, strict=True) if not vector.any()]:
        raise InputError(f"{extractor} has no word of the class names {some(unknown)}.")
    return normalize(vectors, dim=-1).numpy()


def text_tower_key(name: str) -> str:
    """What tells the open_clip model ``name`` from every other one, on any machine."""
    if name == CLIP_B32:  # spares importing open_clip
        return str(parse_name(name)[:2])
    clip = find_clip(parse_name(name))
    if not (clip.name.file or clip.name.is_repository):
        return str((clip.name.model, clip.name.tag))
    digest = xxh3_128(json.dumps(clip.config).encode())
    if file := clip.weights():
        with file.open("rb") as weights:
            hashlib.file_digest(weights, lambda: digest)
    return digest.hexdigest()


def _kept_clip(name: str, texts: list[str]) -> torch.Tensor:
    """The default model takes seconds to load, and commands repeat on the same classes."""
    return kept("names", [name, texts], lambda: ({"x": _clip(name, texts)}, {}))[0]["x"]


@torch.no_grad()
def _clip(name: str, texts: list[str]) -> torch.Tensor:
    import open_clip

    parsed = parse_name(name)
    if not parsed.is_repository and parsed.model not in open_clip.list_models():
        raise InputError(
            f"Unknown text extractor {name!r}: use clip, sbert, glove, none, an open_clip model or "
            "a file of word vectors."
        )
    model, tokenizer = _text_tower(name, text_tower_key(name))
    tokens = tokenizer(texts)
    order = tokens.argmax(1).argsort(stable=True)  # by length, so that each batch pads little
    vectors = torch.cat([_clip_batch(model, part) for part in tokens[order].split(128)])
    return vectors[order.argsort()]


def _clip_batch(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    if (
        getattr(model, "attn_mask", None) is None
        or getattr(model, "text_pool_type", "") != "argmax"
    ):
        return model.encode_text(tokens)
    # Attention is causal and the embedding is read at the end token, so padding is idle work.
    length = int(tokens.argmax(1).max()) + 1
    short = {
        "attn_mask": model.attn_mask[:length, :length],
        "positional_embedding": model.positional_embedding[:length],
    }
    return functional_call(model, short, (None, tokens[:, :length]))[1]


@lru_cache(maxsize=1)  # a run reads the names of each split
def _text_tower(name: str, key: str) -> tuple[Any, Any]:
    """``key`` changes with the weights in a file."""
    return build_text_tower(find_clip(parse_name(name)))


def _sentence_model(name: str, texts: list[str]) -> torch.Tensor:
    library = import_extra("sentence_transformers", extra="text", purpose="This text extractor")
    with fetching(name):
        pooling = None if Path(name).is_dir() else cached_file(HUB + name, [POOLING_FILE])
        model = library.SentenceTransformer(
            str(pooling.parents[1]) if pooling else name, device="cpu"
        )
    return model.encode(texts, convert_to_tensor=True, show_progress_bar=False)


def _word_vectors(path: str, texts: list[str]) -> torch.Tensor:
    """The mean vector of each text's words, from lines of ``word 0.1 -0.2 ...`` as GloVe has."""
    words = [re.findall(r"[^\W_]+", text.lower()) for text in texts]
    wanted, vectors = {word for text in words for word in text}, {}
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            word, *rest = line.split(maxsplit=1) or [""]
            if word.lower() in wanted and (word in wanted or word.lower() not in vectors):
                try:
                    vectors[word.lower()] = torch.tensor([float(v) for v in "".join(rest).split()])
                except ValueError:
                    if word.lower() not in vectors:  # otherwise a phrase that starts with the word
                        raise InputError(
                            f"{path}, line {number}: expected a word and numbers."
                        ) from None
    widths = {len(vector) for vector in vectors.values()}
    if len(widths) > 1:
        raise InputError(f"{path} has vectors of unequal widths: {some(sorted(widths))}.")
    zero = torch.zeros(max(widths, default=1))
    return torch.stack([sum((vectors.get(word, zero) for word in text), zero) for text in words])
