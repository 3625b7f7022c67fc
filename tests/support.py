"""What several test modules share."""

import json
import socket
import subprocess
import sys

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image

from pgfsl.cli import main
from pgfsl.graph import episode_graph

TINY = "test_vit:random"  # 64 channels; 4 patches at 32 px
WORDS = "ant bee cat dog eel fox gnu hen ibis jay koi lark mole newt owl pig ram seal".split()  # noqa: SIM905


def pgfsl(*args):
    """Run the command line in this process. Any exception but an exit fails the test."""
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


def flags(settings):
    """Python's keywords as the command line's options."""
    named = {key.replace("_", "-"): value for key, value in settings.items()}
    return [
        f"--{'' if value else 'no-'}{key}" if isinstance(value, bool) else f"--{key}={value}"
        for key, value in named.items()
    ]


def pgfsl_json(*args):
    result = pgfsl(*args, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def in_two_processes(*args, launcher="torchrun"):
    """Run the command line on the CPU under ``torchrun`` or ``accelerate``."""
    if launcher == "torchrun":
        launch = ["torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        launch += ["--local-addr=127.0.0.1"]
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
        launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    command = [sys.executable, "-m", *launch, "-m", "pgfsl", *map(str, args), "--device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done


def refusal(*args):
    """The one message of a command that must fail."""
    result = pgfsl(*args)
    assert result.exit_code != 0
    assert result.stderr.count("Error:") == 1
    assert not result.stdout
    return result.stderr


def write_classes(folder, names=WORDS, count=6, *, size=32, seed=0, noise=60, suffix=".png"):
    """Class folders of noisy copies of one blocky picture a class."""
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        base = rng.uniform(0, 255, (2, 2, 3))
        for i in range(count):
            pixels = (base + rng.normal(0, noise, base.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((size, size)).save(folder / name / f"{i}{suffix}")
    return folder


def random_episode(shots=(2, 1, 3), queries=4, patches=4, channels=8, *, seed=0, **keywords):
    """A float64 graph with shuffled support and query labels. No patches if ``patches`` is 0."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.repeat_interleave(torch.tensor(shots))
    labels = labels[torch.randperm(len(labels), generator=generator)]
    shape = (len(labels) + queries, *([patches] if patches else []), channels)
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    query_y = torch.randint(len(shots), (queries,), generator=generator)
    return episode_graph(x[: len(labels)], labels, x[len(labels) :], query_y=query_y, **keywords)


def assert_same_with_gradients(actual, expected, inputs):
    """Equal values, and equal gradients of a random projection of them."""
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)
    direction = torch.randn_like(expected)
    gradients = (
        torch.autograd.grad(out, inputs, direction, retain_graph=True, materialize_grads=True)
        for out in (actual, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-6)
