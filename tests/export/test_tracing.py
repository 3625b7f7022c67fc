import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from classifier.helpers import examples, small
from PIL import Image
from support import WORDS, pgfsl, pgfsl_json, refusal, write_classes
from tiny_clip import CLIP

from pgfsl import FewShotClassifier, InputError, create_method
from pgfsl.export import ExportedClassifier, export_onnx
from pgfsl.methods import list_methods
from pgfsl.methods.episode_head import EpisodeHead

ROOT = Path(__file__).parents[2]
SHAPES = (31, 97), (64, 64), (150, 40)


def pictures(paths):
    return [Image.open(path).resize(SHAPES[i % 3]) for i, path in enumerate(paths)]


def assert_same_answers(classifier, file, images):
    exported = ExportedClassifier(file)
    p, strangeness = map(
        np.concatenate, zip(*(exported(np.array([x])) for x in images), strict=True)
    )
    assert exported.classes == classifier.classes_.tolist()
    expected = classifier.set_params(precision="fp32").predict_proba(images)
    assert np.ptp(expected, axis=0).max() > 0.01  # the answers do depend on the image
    np.testing.assert_allclose(p, expected, atol=2e-3)
    np.testing.assert_allclose(strangeness, classifier.strangeness(images), rtol=2e-2, atol=2e-3)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder with the default method's file and model; it has a pile, and a class of a name."""
    folder = tmp_path_factory.mktemp("exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PGFSL_CACHE", str(folder / "cache"))
        paths, labels = examples(folder / "photos", count=8)
        fitted = small(clip=CLIP).fit(paths[::4], labels[::4], name_only=["owl"], unlabelled=paths)
        fitted.save(folder / "mine.pgfsl")
        result = pgfsl("export", folder / "mine.pgfsl", "-o", folder / "mine.onnx")
    assert result.exit_code == 0, result.output
    return folder


def test_the_model_answers_as_the_classifier_does(exported):
    strangers = write_classes(Path("others"), WORDS[:6], 1, seed=5).glob("*/*")
    images = pictures([*sorted(exported.glob("photos/*/*"))[::3], *sorted(strangers)])
    classifier = FewShotClassifier.load(exported / "mine.pgfsl")
    assert_same_answers(classifier, exported / "mine.onnx", images)


def test_it_is_a_standard_model_and_names_no_folder(exported):
    model = onnx.load(exported / "mine.onnx")
    onnx.checker.check_model(model)
    (images,) = model.graph.input
    dims = [dim.dim_param or dim.dim_value for dim in images.type.tensor_type.shape.dim]
    assert (images.name, dims) == ("images", ["n", "height", "width", 3])
    assert [output.name for output in model.graph.output] == ["probabilities", "strangeness"]
    assert not re.search(rb"\.py\b|site-packages|photos", model.SerializeToString())


def test_predict_takes_it_and_imports_no_torch(exported):
    Path("broken.png").write_text("no picture")
    words = [exported / "photos", "broken.png", "--top-k=2", "--reject", "--json"]
    command = [sys.executable, "-X", "importtime", "-m", "pgfsl", "predict", exported / "mine.onnx"]
    done = subprocess.run([*command, *words, "--sort-into=sorted"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "1 of 25 images could not be read" in done.stderr
    assert " onnxruntime." in done.stderr
    assert " torch." not in done.stderr
    expected = json.loads(pgfsl("predict", exported / "mine.pgfsl", *words).stdout)
    for ours, theirs in zip(json.loads(done.stdout), expected, strict=True):
        assert (ours["path"], ours["label"]) == (theirs["path"], theirs["label"])
        assert ours["top"][1]["score"] == pytest.approx(theirs["top"][1]["score"], abs=0.03)
    assert len(list(Path("sorted").glob("*/*"))) == 24


def test_the_manuals_program_needs_only_the_runtime_and_pillow(exported):
    """It runs in a new environment that holds just those, and what they require."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    (site,) = Path("bare").glob("lib/*/site-packages")
    for package in (onnxruntime, Image, np):
        home = Path(package.__file__).parent
        for folder in (
            home,
            *home.parent.glob(f"{'pillow' if package is Image else home.name}.libs"),
        ):
            (site / folder.name).symlink_to(folder)
    shutil.copy(exported / "mine.onnx", "photos.onnx")
    Image.open(exported / "photos/bee/1.png").save("new.jpg", quality=100, subsampling=0)
    (program,) = re.findall(
        r"^```py\n(.*?)^```", (ROOT / "docs/export.md").read_text(), re.M | re.S
    )
    done = subprocess.run(["bare/bin/python", "-Ic", program], capture_output=True, text=True)
    assert done.stdout.split()[:1] == [pgfsl_json("predict", "photos.onnx", "new.jpg")[0]["label"]]
    assert subprocess.run(
        ["bare/bin/python", "-Ic", "import torch"], capture_output=True
    ).returncode


def test_a_version_1_file_of_a_trained_run():
    stored = ROOT / "tests/stored/version_1"
    export_onnx(classifier := FewShotClassifier.load(stored / "patsiml.pgfsl"), "old.onnx")
    assert_same_answers(classifier, "old.onnx", pictures(sorted(stored.glob("photos/*/*"))[::9]))


def test_a_users_module_with_integer_labels_replaces_an_earlier_model(exported):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 5, 4), torch.nn.BatchNorm2d(8))
    paths, _ = examples(Path("photos"))
    classifier = FewShotClassifier(backbone=module, image_size=24, method="matching")
    shutil.copy(exported / "mine.onnx", "mine.onnx")
    export_onnx(classifier.fit(paths, np.repeat([7, 3, 20], 4)), "mine.onnx")
    assert_same_answers(classifier, "mine.onnx", pictures(paths))
    assert module.training


@pytest.mark.parametrize("name", list_methods())
def test_every_head_is_the_same_in_onnx_and_the_manual_names_the_rest(name):
    method = create_method(name, channels=8, text_channels=8)
    if hasattr(method.options, "transductive"):
        method = create_method(name, channels=8, text_channels=8, transductive=False)

    def sets(count):
        patches = {"patches": torch.randn(count, 9, 8)} if method.options.needs().patches else {}
        return {"global": torch.randn(count, 8), **patches}

    ways = 12  # more than a patch method's shortlist
    head = method.eval().fit_features(
        sets(2 * ways), torch.arange(ways).repeat(2), torch.randn(ways, 8)
    )
    without = re.search(
        r"^These have none.*?\n\n", (ROOT / "docs/export.md").read_text(), re.M | re.S
    )
    assert (f"`{name}`" in without[0]) == isinstance(head, EpisodeHead)
    if not isinstance(head, EpisodeHead):
        shapes = {"query": {key: {0: torch.export.Dim.DYNAMIC} for key in sets(1)}}
        with torch.no_grad():
            program = torch.onnx.export(
                head.eval(), (), kwargs={"query": sets(2)}, dynamic_shapes=shapes
            )
            expected = head(query := sets(5))
        torch.testing.assert_close(program(query=query)[0], expected, atol=1e-3, rtol=1e-3)


def test_refusals(exported):
    photos, tiny = exported / "photos", ["--backbone=test_vit:random", "--image-size=32"]
    assert "tim has no head" in refusal("export", photos, "--method=tim", *tiny, "-o", "a.onnx")
    assert "ends in .onnx" in refusal("export", exported / "mine.pgfsl", "-o", "a.pgfsl")
    theirs = onnx.load(exported / "mine.onnx")
    theirs.producer_name = "pytorch"
    del theirs.metadata_props[:]
    onnx.save(theirs, "theirs.onnx")
    assert "it was kept" in refusal("export", exported / "mine.pgfsl", "-o", "theirs.onnx")
    assert "not a pgfsl ONNX model" in refusal("predict", "theirs.onnx", photos)
    Path("cut.onnx").write_bytes((exported / "mine.onnx").read_bytes()[:5000])
    assert "not a readable ONNX model" in refusal("predict", "cut.onnx", photos)
    message = refusal("predict", exported / "mine.onnx", photos, "--transductive")
    assert "--transductive needs the classifier itself" in message
    assert sorted(path.name for path in Path().iterdir()) == ["cut.onnx", "theirs.onnx"]


class ChangesInOnnx(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3)) * (-1 if torch.compiler.is_exporting() else 1)


class Branches(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3)) if x.sum() > 0 else x.amax((2, 3))


@pytest.mark.parametrize(
    ("module", "message"), [(ChangesInOnnx, "gives other answers"), (Branches, "torch cannot turn")]
)
def test_a_model_that_would_be_wrong_is_not_written(module, message):
    classifier = FewShotClassifier(backbone=module(), image_size=8, method="protonet")
    with pytest.raises(InputError, match=message):
        export_onnx(classifier.fit(*examples(Path("photos"))), "wrong.onnx")
    assert not list(Path().glob("*.onnx"))
