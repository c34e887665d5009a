"""The two ways to an ONNX file with 8-bit weights and activations. Both change the file in place.

On x86 without VNNI, onnxruntime adds pairs of unsigned-by-signed products in 16 bits, where 2 * 255 * 127 saturates. So
weights are either signed and within 64 of zero, which keeps the fastest kernels, or unsigned, which keeps all 8 bits.
"""

import tempfile
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from milepost.errors import ExportError, require
from milepost.export.onnx_files import arrays
from milepost.export.tracing import explained
from milepost.spec.serving import Feed

_WEIGHTED = ("Conv", "Gemm", "MatMul")
_ONE_FILE_BYTES = 3 * 2**29
"""Where torch too gives the weights a file of their own, short of protobuf's 2 GB."""
_OFF_THE_GRID = 0.01
"""In steps of the grid. Folding BatchNorm into a channel scales its grid with it, and costs only the last bits."""


def calibrate(path: Path, feeds: Iterable[Feed]) -> None:
    """After training: onnxruntime takes each activation's range from `feeds`."""
    quantization = require("onnxruntime.quantization", "export")
    onnx, each = require("onnx", "export"), map(arrays, feeds)
    graph = onnx.load(path, load_external_data=False).graph
    # onnxruntime's kernel takes no scales by channel for a stack of matrices.
    stacks = {item.name for item in graph.initializer if len(item.dims) > 2}
    left = [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in stacks]
    with explained("the model cannot be quantised"), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        quantization.quantize_static(
            path,
            quantised := Path(folder, path.name),
            types.SimpleNamespace(get_next=lambda: next(each, None)),
            quant_format=quantization.QuantFormat.QDQ,
            # Not additions or products in general, which would round a detector's coordinates.
            op_types_to_quantize=[*_WEIGHTED, "Relu", "MaxPool"],
            nodes_to_exclude=left,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            reduce_range=True,
            use_external_data_format=_weights_file(path).exists(),
            extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )
        model = onnx.load(quantised)
    del model.graph.value_info[:]
    _save(model, path)


def store_rounded_weights(path: Path) -> None:
    """After quantisation-aware training: weights that lie on their channel's grid are stored as its integers."""
    onnx = require("onnx", "export")
    model = onnx.load(path)
    graph, nodes, stored = model.graph, [], dict[tuple[str, int], str]()
    floats = {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer}
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in floats and floats[node.input[0]].ndim == 2:
            floats[node.output[0]] = floats[node.input[0]].T
        if node.op_type in _WEIGHTED and node.input[1] in floats:
            transposed = any(item.name == "transB" and item.i for item in node.attribute)
            key = name, axis = node.input[1], 0 if node.op_type == "Conv" or transposed else 1
            if key not in stored and (parts := _on_grid(floats[name], axis)):
                names = [f"{name}.{axis}.{part}" for part in ("uint8", "scale", "zero", "rounded")]
                graph.initializer.extend(map(onnx.numpy_helper.from_array, parts, names))
                nodes.append(onnx.helper.make_node("DequantizeLinear", names[:3], names[3:], axis=axis))
                stored[key] = names[3]
            node.input[1] = stored.get(key, name)
        nodes.append(node)
    read = {name for node in nodes for name in node.input} | {output.name for output in graph.output}
    nodes = [node for node in nodes if node.op_type != "Transpose" or node.output[0] in read]
    read = {name for node in nodes for name in node.input}
    initializers = [item for item in graph.initializer if item.name in read]
    graph = onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers)
    model.graph.CopyFrom(graph)
    _save(model, path)


def _on_grid(weight: Any, axis: int) -> tuple[Any, Any, Any] | None:
    """The integers, unsigned, and each channel's scale and zero point."""
    if weight.dtype != np.float32 or weight.ndim < 2:
        return None
    largest = np.abs(weight).max(tuple(other for other in range(weight.ndim) if other != axis), keepdims=True)
    scale = np.where(largest > 0, largest / np.float32(127), np.float32(1))
    integers = np.rint(weight / scale)
    if np.abs(weight / scale - integers).max() > _OFF_THE_GRID:
        return None
    return (integers + 128).astype(np.uint8), scale.reshape(-1), np.full(scale.size, 128, np.uint8)


def _save(model: Any, path: Path) -> None:
    onnx = require("onnx", "export")
    integers = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    if not any(item.data_type in integers and len(item.dims) > 1 for item in model.graph.initializer):
        raise ExportError("the model has no convolution or linear layer that could be stored in int8")
    (weights := _weights_file(path)).unlink(missing_ok=True)
    large = sum(len(item.raw_data) for item in model.graph.initializer) > _ONE_FILE_BYTES
    onnx.save(model, path, save_as_external_data=large, location=weights.name)


def _weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
