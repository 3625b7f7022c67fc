import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgfsl.classifier.leave_one_out import estimate, fit_scale, folds


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30)), min_size=1, max_size=90))
def test_each_photo_is_tested_once_without_its_copies(images):
    y, photo = torch.tensor([(image[0], images.index(image)) for image in images]).T
    tested = []
    for kept, out in folds(photo, y):
        assert not torch.isin(photo[out], photo[kept]).any()
        assert y[kept].unique().equal(y.unique())
        tested += photo[out].tolist()
    testable = [p for p in photo.unique().tolist() if len(photo[y == y[p]].unique()) > 1]
    assert sorted(tested) == testable
    assert sum(out.sum() for _, out in folds(photo, y, most=7)) == min(7, len(testable))


def test_estimate_counts():
    predicted, true = torch.tensor([[1, 1, 0, 0, 1], [0, 0, 0, 1, 1]])
    photo, y = torch.tensor([[0, 1, 2, 3, 4, 4, 6], [0, 0, 0, 1, 1, 1, 2]])
    result = estimate(predicted, true, photo, y, "abc")
    assert (result.accuracy, result.untested_classes, result.duplicates) == (40, 1, 1)
    assert result.confusions == [("a", "b", 2), ("b", "a", 1)]


def test_scale_recovers_the_true_temperature_or_keeps_to_its_prior():
    logits = 2 * torch.randn(4000, 4)
    y = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_scale(3 * logits, y, spread=1) == pytest.approx(1 / 3, rel=0.1)
    assert fit_scale(logits[:0], y[:0], spread=1) == pytest.approx(1)


def test_large_classes_take_five_rounds_and_each_photo_is_tested_once():
    for smallest, count in (21, 5), (20, 20):
        y = torch.tensor([0] * 40 + [1] * smallest)
        rounds = folds(torch.arange(len(y)), y)
        assert len(rounds) == count
        assert (sum(out.long() for _, out in rounds) == 1).all()
