import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from milepost.export import int8, onnx_files
from milepost.slim import quantization
from milepost.slim.settings import Quantize


@pytest.mark.parametrize("method", ["ptq", "qat"])
def test_the_largest_products_saturate_on_no_processor(tmp_path, method):
    """Without VNNI, x86 adds two products of an unsigned and a signed byte in 16 bits, and 2 * 255 * 127 is more."""
    model, path = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Flatten(), nn.Linear(16, 2)), tmp_path / "model.onnx"
    for layer in model[::2]:
        nn.init.constant_(layer.weight, 1 / 16)
        nn.init.zeros_(layer.bias)
    model[2].weight.data[1] *= -1
    x = torch.ones(2, 16, 1, 1)
    if method == "qat":
        quantization.prepare(model, Quantize())
        model(x)
        quantization.freeze(model)
    onnx_files.write(torch.export.export(model.eval(), (x,)), path, {"x": {}}, ["y"])
    if method == "qat":
        int8.store_rounded_weights(path)
    else:
        int8.calibrate(path, [{"x": x}])
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found, [[1, -1]] * 2, atol=1e-5)
    weights = [onnx.numpy_helper.to_array(item) for item in onnx.load(path).graph.initializer if len(item.dims) > 1]
    assert len(weights) == 2
    for weight in weights:
        assert weight.dtype == np.uint8 or (weight.dtype == np.int8 and 2 * 255 * abs(weight.astype(int)).max() < 2**15)


@pytest.mark.parametrize("large", [False, True])
def test_weights_in_a_file_of_their_own_are_quantised_and_leave_no_float_copy(tmp_path, monkeypatch, large):
    model, path, x = nn.Linear(64, 64), tmp_path / "model.onnx", torch.rand(2, 64)
    onnx_files.write(torch.export.export(model.eval(), (x,)), path, {"x": {}}, ["y"])
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx.data")
    monkeypatch.setattr(int8, "_ONE_FILE_BYTES", 0 if large else 2**20)
    int8.calibrate(path, [{"x": x}])
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found, model(x).detach(), atol=0.02)
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert ("model.onnx.data" in sizes) is large and sum(sizes.values()) < model.weight.nbytes / 2
