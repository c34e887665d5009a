"""ONNX files, and onnxruntime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from milepost.errors import require
from milepost.export.tracing import explained
from milepost.spec.serving import Feed, Runtime

OPSET = 18


def write(
    program: torch.export.ExportedProgram, path: Path, axes: Mapping[str, Mapping[int, str]], outputs: Sequence[str]
) -> None:
    """`axes` has every input, in order."""
    require("onnxscript", "export")
    with explained("the model has no ONNX form"):
        converted: Any = torch.onnx.export(
            program, input_names=list(axes), output_names=outputs, opset_version=OPSET, dynamo=True, verbose=False
        )
        graph = converted.model.graph
        labels = {str(value.shape[axis]): label for value in graph.inputs for axis, label in axes[value.name].items()}
        for value in (*graph.inputs, *graph.outputs):
            value.shape = type(value.shape)(labels.get(str(size), size) for size in value.shape or ())
        # Notes on each node hold paths and source code, and outweigh a small model's weights.
        for item in (graph, *graph.all_nodes(), *graph.inputs, *graph.outputs, *graph.initializers.values()):
            item.metadata_props.clear()
        for value in (value for node in graph.all_nodes() for value in node.outputs if not value.is_graph_output()):
            value.shape = value.type = None
            value.metadata_props.clear()
        converted.save(path, external_data=False)  # Past protobuf's 2 GB, the weights get a second file anyway.


def runtime(path: Path) -> Runtime:
    onnxruntime = require("onnxruntime", "export")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Training may share these cores.
    with explained(f"onnxruntime cannot load {path.name}"):
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(feed: Feed) -> Sequence[torch.Tensor]:
        return [torch.from_numpy(array) for array in session.run(None, arrays(feed))]

    return run


def arrays(feed: Feed) -> dict[str, Any]:
    return {name: tensor.contiguous().numpy() for name, tensor in feed.items()}
