"""What marks an ONNX file as pgfsl's. Imports no NumPy."""

from pathlib import Path

from pgfsl.errors import InputError
from pgfsl.files import check_output

KIND, VERSION = "ONNX model", 1
INPUT, OUTPUTS = "images", ("probabilities", "strangeness")
IR_VERSION, PRODUCER = 10, "pgfsl"
START = f"\x08{IR_VERSION:c}\x12{len(PRODUCER):c}{PRODUCER}"  # those two, as protobuf writes them


def is_onnx(path: Path) -> bool:
    """Whether ``path`` is named as an ONNX model is."""
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def check_target(path: Path) -> None:
    """Refuses a path that an exported model may not be written to."""
    if not is_onnx(path):
        raise InputError(f"{path} must be a file whose name ends in .onnx.")
    check_output(path, f"classifier's {KIND}", starts_with=START)
