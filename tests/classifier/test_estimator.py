import pickle
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from classifier.helpers import examples, small
from PIL import Image, ImageOps
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from support import TINY, WORDS, write_classes
from tiny_clip import CLIP
from torch.nn.functional import normalize
from torch.testing import assert_close

from pgfsl import FewShotClassifier, InputError, create_method, experiments, register_method
from pgfsl.classifier import inference
from pgfsl.data import as_images
from pgfsl.encoders import Encoder, load_backbone, save_backbone
from pgfsl.graph import NodeType, episode_graph
from pgfsl.methods import Method
from pgfsl.nn import class_scores

TRAINING = {"way": 2, "queries": 2, "epochs": 1, "train_episodes": 2, "val_episodes": 2}
TRAINING |= {"episodes": 2, "figures": False, "out": "run"}


def tokens(images, crop):
    batches = Encoder(load_backbone(TINY, 32, crop=crop)).encode(as_images(images))
    return torch.from_numpy(np.concatenate([batch.pooled for batch in batches]))


def test_paths_pictures_arrays_and_generators_are_one_thing(data):
    paths, labels = data
    classifier = small().fit(paths[::2], labels[::2])
    assert classifier.predict(paths).tolist() == labels
    expected = classifier.predict_proba(paths)
    assert_close(expected.sum(1), np.ones(12, np.float32))
    arrays = np.stack([np.asarray(Image.open(path)) for path in paths])
    for images in (arrays, list(map(Image.fromarray, arrays)), iter(paths)):
        assert_close(classifier.predict_proba(images), expected)
    assert classifier.predict([]).shape == (0,)
    assert classifier.predict_proba([]).shape == (0, 3)


@pytest.mark.parametrize("classes", [[-7, 0, 10**12], [-1, 2**63, 2**70], ["10", "9", "é/=x"]])
def test_labels_come_back_as_they_went_in(data, classes):
    labels = [label for label in classes[::-1] for _ in range(4)]
    small().fit(data[0], labels).save("c")
    classifier = FewShotClassifier.load("c")
    assert classifier.classes_.tolist() == classes
    assert classifier.predict(data[0]).tolist() == labels


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b"], "12 images but 2 labels"),
        (["a", 1] * 6, "mix strings and integers"),
        ([0.5, 1] * 6, "#0 is 0.5"),
        ([1, None] * 6, "missing"),
        (["Red_Fox", "red fox"] * 6, "Two spellings"),
        (np.zeros((12, 2)), "flat sequence"),
    ],
)
def test_bad_labels_are_refused_before_encoding(data, encoded, labels, message):
    with pytest.raises(InputError, match=message):
        small().fit(data[0], labels)
    assert not encoded


def test_scikit_learn_takes_it(data):
    classifier = small()
    assert is_classifier(classifier) and isinstance(classifier, BaseEstimator)
    assert not hasattr(classifier, "classes_")
    with pytest.raises(NotFittedError, match="call fit first"):
        classifier.predict(data[0])
    assert cross_val_score(classifier, *data, cv=2).tolist() == [1, 1]
    copy = clone(classifier.fit(*data).set_params(transductive=True))
    assert copy.get_params() == classifier.get_params()
    assert not hasattr(copy, "classes_")
    assert pickle.loads(pickle.dumps(classifier)).score(*data) == 1


def test_a_search_compares_methods_on_a_data_frame(data):
    frame = pd.DataFrame({"path": data[0], "label": data[1]})
    grid = {"method": ["protonet", "labelprop"]}
    search = GridSearchCV(FewShotClassifier(backbone=TINY, image_size=32), grid, cv=2)
    search.fit(frame[["path"]], frame[["label"]])
    assert search.best_estimator_.summary()["method"] == search.best_params_["method"]
    assert search.best_score_ == 1


def test_scikit_learns_keywords_and_the_manuals_both_work(data):
    paths, labels = data
    assert small().fit(X=paths, y=labels).predict(images=paths).tolist() == labels
    assert small().partial_fit(images=paths, labels=labels).score(X=paths, y=labels) == 1


@pytest.mark.parametrize("in_constructor", [False, True])
@pytest.mark.parametrize("classes", [WORDS[:3], [1, 2, 3]])
def test_names_survive_cross_val_predict(data, classes, in_constructor):
    paths, labels = np.array(data[0]), np.repeat(classes, 4)
    names = {"class_names": dict(zip(classes, ["an ant", "a bee", "a cat"], strict=True))}
    even, odd = np.arange(12).reshape(6, 2).T
    expected = small(clip=CLIP).fit(paths[even], labels[even], **names).predict_proba(paths[odd])
    nameless = small(clip=CLIP, names=False).fit(paths[even], labels[even])
    assert not np.allclose(nameless.predict_proba(paths[odd]), expected, rtol=1e-3, atol=0)
    actual = cross_val_predict(
        small(clip=CLIP, **names if in_constructor else {}),
        paths,
        labels,
        cv=[(even, odd), (odd, even)],
        method="predict_proba",
        params=None if in_constructor else names,
    )
    assert_close(actual[odd].astype(np.float32), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("method", "options", "transductive"),
    [
        ("fusion", {"clip": "none", "weighing": "fixed"}, False),
        ("fusion", {"clip": "none", "weighing": "fixed", "propagation": "voting"}, True),
        ("protonet", {"metric": "l2"}, False),
        ("labelprop", {"neighbours": 4}, False),
    ],
)
def test_one_shot_probabilities_are_the_methods(tmp_path, method, options, transductive):
    paths, labels = examples(tmp_path, count=6, noise=60)
    queries = [path for path in paths if path not in paths[::6]]
    params = {"method": method, "options": options, "transductive": transductive}
    classifier = FewShotClassifier(backbone=TINY, image_size=32, **params)
    classifier.fit(paths[::6], labels[::6]).save("c")
    support, query = (tokens(part, crop=method != "fusion") for part in (paths[::6], queries))
    options = options | ({"transductive": True} if transductive else {})
    logits = create_method(method, channels=64, **options)(episode_graph(support, [0, 1, 2], query))
    for fitted in (classifier, FewShotClassifier.load("c")):
        assert_close(fitted.predict_proba(queries), logits.softmax(1).numpy(), atol=1e-3, rtol=0)
    assert classifier.estimate_.accuracy is None


def test_a_patch_method_and_a_plug_in_with_only_scores_serve(data):
    @register_method("farthest")
    class Farthest(Method):
        def scores(self, graph):
            query, means = graph.tokens(NodeType.QUERY_GLOBAL), graph.tokens(NodeType.PROTOTYPE)
            return -class_scores(query, means, graph, "cosine")

    for method, accuracy in ("dn4", 1), ("farthest", 0):
        classifier = FewShotClassifier(method=method, backbone=TINY, image_size=32)
        assert classifier.fit(*data).score(*data) == accuracy


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"method": "patsiml"}, "must be trained"),
        ({"method": "whitening"}, "must be trained"),
        ({"method": "protonet", "clip": CLIP}, "no option clip"),
        ({"method": "protonet", "transductive": True}, "each image alone"),
        ({"precision": "fp8"}, "precision must be"),
    ],
)
def test_wrong_parameters_are_refused_before_encoding(data, encoded, params, message):
    with pytest.raises(InputError, match=message):
        FewShotClassifier(backbone=TINY, image_size=32, **params).fit(*data)
    assert not encoded


def test_a_module_is_left_as_given(data):
    layers = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.BatchNorm2d(8), torch.nn.Flatten()
    before = deepcopy((module := torch.nn.Sequential(*layers)).state_dict())
    classifier = FewShotClassifier(method="protonet", backbone=module, image_size=np.int64(32))
    expected = classifier.fit(*data).predict_proba(data[0])
    assert classifier.score(*data) == 1
    classifier.save("c")
    loaded = FewShotClassifier.load("c", backbone=module)
    for other in (clone(classifier).fit(*data), pickle.loads(pickle.dumps(classifier)), loaded):
        assert_close(other.predict_proba(data[0]), expected)
        assert other.backbone.training
        assert_close(other.backbone.state_dict(), before)
    assert loaded.backbone is classifier.backbone is module
    assert all(weight.requires_grad for weight in module.parameters())
    with pytest.raises(InputError, match="module"):
        FewShotClassifier.load("c").predict(data[0])


def test_a_file_alone_answers_the_same_and_takes_more_examples(tmp_path, encoded, monkeypatch):
    paths, labels = examples(tmp_path / "old")
    queries = np.stack([np.asarray(Image.open(path)) for path in paths])
    first = small(clip=CLIP).fit(paths[4:], labels[4:])
    whole = small(clip=CLIP).fit(paths, labels)
    first.save("c", pictures=True)
    shutil.rmtree(tmp_path / "old")
    monkeypatch.setenv("PGFSL_CACHE", str(tmp_path / "empty"))
    loaded = FewShotClassifier.load("c")
    assert loaded.estimate_ == first.estimate_
    for answer in ("predict_proba", "strangeness"):
        assert_close(getattr(loaded, answer)(queries), getattr(first, answer)(queries))
    assert loaded.explain(queries[5], top_k=1).matches[0].path == paths[5].name

    encoded.clear()
    loaded.partial_fit(queries[:4], labels[:4]).partial_fit(queries[:4], labels[:4])
    assert sum(encoded) == 2 * 4  # once by each encoder
    assert loaded.summary()["classes"] == whole.summary()["classes"]
    assert_close(loaded.predict_proba(queries), whole.predict_proba(queries), atol=1e-3, rtol=0)


def test_names_come_from_labels_or_are_given(data):
    classifier, numbers = small(clip=CLIP), np.arange(12) // 4
    assert classifier.fit(data[0], numbers).summary()["name_trust"] is None
    given = classifier.fit(data[0], numbers, class_names=dict(enumerate(WORDS[:3]))).summary()[
        "name_trust"
    ]
    assert given == pytest.approx(classifier.fit(*data).summary()["name_trust"])
    with pytest.raises(InputError, match="no example has: yak"):
        classifier.fit(*data, class_names={"yak": "a yak"})


def test_streaming_reads_a_chunk_at_a_time_and_solves_once(data, monkeypatch):
    classifier, drawn = small().fit(*data), []
    monkeypatch.setattr(inference, "CHUNK", 2)
    monkeypatch.delattr(Method, "fit_features")
    images = [data[0][0], "gone.png", b"", b"junk", np.zeros((8, 8), np.uint8), data[0][11]]
    stream = classifier.stream(drawn.append(1) or image for image in images)
    first = next(stream)
    assert len(drawn) == 2
    answers = [first, *stream]
    assert [answer.error is None for answer in answers] == [True, False, False, False, True, True]
    assert (answers[0].label, answers[4].path, answers[5].label) == ("ant", "image #4", "cat")
    with pytest.raises(InputError, match=r"gone\.png"):
        classifier.predict(images)


@pytest.mark.parametrize(
    "copy",
    [
        lambda photo: photo.resize((48, 48)),
        ImageOps.mirror,
        lambda photo: photo.rotate(3, Image.Resampling.BILINEAR),
    ],
)
def test_copies_do_not_inflate_the_estimate(copy):
    blocks = np.random.default_rng(0).integers(0, 255, (12, 4, 4, 3), np.uint8)
    photos, labels = [Image.fromarray(block).resize((64, 64)) for block in blocks], [0, 1, 2] * 4
    whole = small().fit([*photos * 2, *map(copy, photos)], labels * 3).estimate_
    assert (whole.tested, whole.duplicates) == (12, 24)
    assert whole.accuracy < 70  # the labels mean nothing
    small().fit(photos, labels).save("c")
    added = FewShotClassifier.load("c").partial_fit(list(map(copy, photos)), labels).estimate_
    assert (added.tested, added.duplicates) == (12, 12)


@pytest.mark.parametrize("name", ["same.png", "saved again.jpg"])
def test_a_photo_has_one_label_and_a_later_one_replaces_it(data, name):
    paths, labels = data
    Image.open(paths[0]).save(name)
    with pytest.raises(InputError, match=rf"0\.png is ant and {name} is bee"):
        small().fit([*paths, name], [*labels, "bee"])
    classifier = small().fit(*data).partial_fit([name], ["Yak"])
    counts = {row["label"]: row["images"] for row in classifier.summary()["classes"]}
    assert counts == {"Yak": 1 if name == "same.png" else 2, "ant": 3, "bee": 4, "cat": 4}
    assert "was ant, and is now Yak" in classifier.notes_[0]


def test_left_and_right_may_be_the_classes(data):
    photos = [Image.open(path).convert("RGB") for path in data[0][::4]]
    classifier = small().fit([*photos, *map(ImageOps.mirror, photos)], ["left"] * 3 + ["right"] * 3)
    assert classifier.summary()["images"] == 6


def test_labels_are_matched_to_the_fitted_classes(data):
    numbers = np.arange(12) // 4
    assert small().fit(data[0], numbers.astype(str)).score(data[0], numbers) == 1
    with pytest.raises(InputError, match="None of the labels"):
        small().fit(data[0], numbers.astype(str)).score(*data)
    classifier = small().fit(data[0][1:], ["Red_Fox"] * 3 + data[1][4:])
    classifier.partial_fit(data[0][:1], ["red fox"])
    assert classifier.classes_.tolist() == ["Red_Fox", "bee", "cat"]


def test_the_edge_of_a_wide_photo_counts():
    photos = np.full((2, 32, 160, 3), 128, np.uint8)
    photos[0, :, :32], photos[1, :, :32] = (255, 0, 0), (0, 0, 255)
    assert small().fit(photos, [0, 1]).predict_proba(photos).diagonal().min() > 0.9


def test_strangers_are_rejected(data, tmp_path):
    strangers, _ = examples(tmp_path / "others", ["yak"], seed=5)
    labels = small().fit(*data).predict([*data[0], *strangers], reject=True)
    assert labels.tolist() == [*data[1], *[None] * 4]


def test_a_failed_addition_changes_nothing(data):
    classifier = small().fit(*data)
    with pytest.raises(InputError, match="1 of the examples"):
        classifier.partial_fit([data[0][0], b"junk"], ["yak", "yak"])
    assert classifier.classes_.tolist() == WORDS[:3]


@pytest.mark.parametrize(
    ("method", "options"),
    [("patsiml", {"text": CLIP}), ("prototypeformer", {"hidden_channels": 8})],
)
def test_a_run_and_its_backbone_file_travel_in_the_file(tmp_path, data, method, options):
    save_backbone(load_backbone(TINY, 32), backbone := tmp_path / "backbone")
    folder = write_classes(tmp_path / "training", WORDS[8:14])
    experiments.run(method, data=folder, backbone=backbone, **options | TRAINING)
    classifier = FewShotClassifier(run="run").fit(*data)
    assert classifier.score(*data) == 1
    classifier.save("c")
    assert str(tmp_path).encode() not in Path("c").read_bytes()
    backbone.unlink()
    save_backbone(load_backbone(TINY, 32, seed=1), backbone)
    with pytest.raises(InputError, match="backbone"):
        FewShotClassifier(run="run").fit(*data)
    shutil.rmtree("run")
    backbone.unlink()
    loaded = FewShotClassifier.load("c")
    assert_close(loaded.predict_proba(data[0]), classifier.predict_proba(data[0]))
    assert loaded.summary()["method"] == method


def test_a_classifier_from_a_run_crops_as_the_run_did(tmp_path):
    folder = write_classes(tmp_path / "training", WORDS[8:14])
    experiments.run("protonet", data=folder, backbone=TINY, image_size=32, **TRAINING)
    blocks = np.random.default_rng(0).integers(0, 255, (6, 2, 6, 3), np.uint8)
    wide = [Image.fromarray(block).resize((96, 32)) for block in blocks]
    x = normalize(tokens(wide, crop=True), dim=1)
    FewShotClassifier(run="run").fit(wide[:3], [0, 1, 2]).save("c")
    actual = FewShotClassifier.load("c").predict_proba(wide[3:])
    assert_close(actual, (10 * x[3:] @ x[:3].T).softmax(1).numpy(), atol=1e-3, rtol=0)
