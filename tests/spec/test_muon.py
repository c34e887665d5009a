import pytest
import torch
from torch import nn

import milepost as mp
from milepost.spec.muon import orthogonalized
from milepost.spec.optimizers import OptimizerSpec


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_an_update_keeps_its_directions_and_has_singular_values_near_one(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = left.T @ orthogonalized(left * torch.logspace(0, -1.3, 32) @ right) @ right.T
    assert 0.6 < values.diag().min() < values.diag().max() < 1.25
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)


def test_muon_takes_the_hidden_matrices_within_its_limit_and_adamw_the_rest():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Conv2d(8, 32, 3), nn.Linear(64, 64), nn.Linear(64, 3))
    for limit, layers in ((None, [1, 2]), (32, [1])):
        adamw, muon = OptimizerSpec("muon_adamw", muon_limit=limit).build(model)
        assert [*map(id, muon.param_groups[0]["params"])] == [id(model[at].weight) for at in layers]
        assert len(adamw.param_groups[0]["params"]) == 7 - len(layers)
    with pytest.raises(mp.ConfigError, match="not a setting of sgd"):
        OptimizerSpec("sgd", muon_limit=32)
