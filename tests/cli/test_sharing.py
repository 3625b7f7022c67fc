"""The classifier's commands in several processes."""

import json
from pathlib import Path

import pytest
from support import TINY, WORDS, in_two_processes, pgfsl, pgfsl_json, write_classes

from pgfsl.encoders import Encoder
from pgfsl.training import processes

TINY_FLAGS = ["--backbone", TINY, "--image-size=32", "--clip=none", "--precision=fp32"]


@pytest.fixture
def folders():
    known, pile = Path("known"), Path("pile")
    return write_classes(known, WORDS[:3], 2), write_classes(pile, WORDS[:3], 5, seed=1)


def assert_same(actual, expected):
    """Equal JSON, but for the rounding of floats."""
    if isinstance(expected, dict):
        assert_same([*actual.items()], [*expected.items()])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=1e-4)
    else:
        assert actual == expected


def sorted_files(folder):
    return sorted(path.relative_to(folder) for path in Path(folder).rglob("*.png"))


def test_predict_under_torchrun_prints_and_sorts_once(folders, monkeypatch):
    one = pgfsl_json("predict", *folders, *TINY_FLAGS, "--sort-into=one")
    monkeypatch.setenv("PGFSL_CACHE", "empty")
    done = in_two_processes("predict", *folders, *TINY_FLAGS, "--sort-into=two", "--json")
    assert_same(json.loads(done.stdout), one)
    assert done.stderr.count("Sorted into") == 1
    assert sorted_files("two") == sorted_files("one") != []


@pytest.mark.parametrize(
    ("words", "images"),
    [
        (["predict", "known", "pile", *TINY_FLAGS], 21),
        (["predict", "saved.pgfsl", "pile"], 15),
        (["suggest", "pile", "-n3", *TINY_FLAGS], 15),
        (["suggest", "pile", "-n3", "--known=known", *TINY_FLAGS], 21),
        (["audit", "pile", *TINY_FLAGS], 15),
        (["fit", "known", "--unlabelled=pile", "-o", "new.pgfsl", *TINY_FLAGS], 21),
    ],
)
def test_each_process_encodes_only_its_share(words, images, folders, monkeypatch):
    """The two processes are played in turn, the second one first."""
    pgfsl_json("fit", "known", "-o", "saved.pgfsl", *TINY_FLAGS)
    alone = pgfsl_json(*words)
    encoded, embed, start = [], Encoder.embed, processes.Processes.__init__
    monkeypatch.setattr(Encoder, "embed", lambda e, x, k: encoded.extend(x) or embed(e, x, k))
    monkeypatch.setenv("PGFSL_CACHE", "empty")

    def play(rank):
        def join(self, device):
            with monkeypatch.context() as patch:
                patch.setenv("WORLD_SIZE", "1")
                start(self, device)
            self.rank, self.count = rank, 2

        encoded.clear()
        monkeypatch.setattr(processes.Processes, "__init__", join)
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        result = pgfsl(*words, "--json")
        assert result.exit_code == 0, result.output
        return result.stdout, len(encoded)

    assert play(1) == ("", images // 2)
    printed, count = play(0)
    assert count == images - images // 2
    assert_same(json.loads(printed), alone)
