import pytest
import torch
from support import TINY, write_classes
from torch.nn.functional import normalize
from torch.testing import assert_close

from pgfsl import FewShotClassifier
from pgfsl.classifier.explain import PAIRS, match_patches


def test_patches_are_matched_with_their_mirror_images():
    patches = normalize(torch.randn(6, 6, 32), dim=-1)
    cosines = patches.flatten(0, 1) @ patches.flip(1).flatten(0, 1).T
    similarity, pairs, values = match_patches(cosines, torch.eye(36)[8])
    assert len(pairs) == len(values) == PAIRS
    assert_close(pairs[0, 0].tolist(), [2.5 / 6, 1.5 / 6])  # the salient patch: column 2, row 1
    assert_close(pairs[:, 1, 0], 1 - pairs[:, 0, 0])
    assert_close(pairs[:, 1, 1], pairs[:, 0, 1])
    assert_close(similarity, torch.ones(6, 6).numpy())


def test_the_evidence_shown_is_the_patch_term_of_the_logits(tmp_path):
    folder = write_classes(tmp_path, ["ant", "bee", "cat"], noise=60)
    classifier = FewShotClassifier.open(folder, backbone=TINY, image_size=64, clip="none")
    image, head = next(folder.glob("bee/*")), classifier.model_.linear_head
    explanation = classifier.explain(image)
    sets = classifier.model_.pipeline.extractor.encode([image]).sets
    whole, patches, head.patches = head(sets)[0], head.patches, None
    term = (whole - head(sets)[0]) / (head.scale * patches.gain)
    for match in explanation.matches:
        expected = term[list(classifier.classes_).index(match.label)]
        assert match.evidence[match.counted].mean() == pytest.approx(float(expected), abs=1e-4)
        assert match.weights.sum() == pytest.approx(1)
    drawn = [image.get_clim() for axes in explanation.figure().axes for image in axes.images[1:]]
    assert drawn == [(0, 0.6), (0, 4)] * 3


def test_a_method_without_a_patch_graph_is_not_said_to_use_its_matches(tmp_path):
    folder = write_classes(tmp_path, ["ant", "bee"])
    classifier = FewShotClassifier.open(folder, method="protonet", backbone=TINY, image_size=32)
    explanation = classifier.explain(next(folder.glob("bee/*")))
    assert explanation.matches[0].evidence is None
    assert "not part of its score" in " ".join(explanation.figure().get_suptitle().split())
