"""Opening models on ONNX Runtime. Imports no torch."""

import os
from pathlib import Path
from typing import Any

SILENT = 4  # the log level for fatal errors; it raises the others too


def open_session(model: bytes | str | Path, *, threads: int = 0, optimize: bool = True) -> Any:
    """Returns an ``InferenceSession`` on the CPU, which any number of threads may call.

    Args:
        model: An ONNX model, or its file.
        threads: That one call uses; by default all cores.
        optimize: Whether ONNX Runtime rewrites the model first.
    """
    # It would report its use to Microsoft, unless it is told not to before it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for builds that ignore the variable
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = SILENT, threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # wastes a busy CPU
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
