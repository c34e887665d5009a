import itertools
import json
import shutil
import sys
from pathlib import Path

import cloudpickle
import onnx
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import milepost as mp
from milepost.slim import wrapping

from support import Call, Crash, Plain, at_step, crash, estimator, final, results, task_with, train


def pictures(count=64, seed=0):
    x = torch.randn(count, 2, 6, 6, generator=torch.Generator().manual_seed(seed))
    return lambda: mp.Batches(torch.utils.data.TensorDataset(x, x.mean(1)[:, :3].mean(2).argmax(1)), 16)


class Net(nn.Module):
    def __init__(self, width=16, classes=3):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(width, 8, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, width, 1)
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(width * 36, 12), nn.Dropout(0.2), nn.Linear(12, classes))

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


class Pictures(Plain):
    def __init__(self, width=16, classes=3):
        self.width, self.classes = width, classes

    def build_model(self):
        return Net(self.width, self.classes).to(memory_format=torch.channels_last)


def go(run, task, steps=10, when="inline", **settings):
    return train(run, task, steps, mp.EvalSpec(pictures(24, 1), when=when), pictures(), **settings)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run = tmp_path_factory.mktemp("slim") / "original"
    go(run, Pictures(), 20)
    return run


@pytest.fixture
def no_table(monkeypatch):
    """The table costs seconds of exporting, and has tests of its own."""
    monkeypatch.setattr(wrapping._Slimmed, "finish_run", lambda self, experiment: None)


def ways(original):
    return {
        "pruned and taught": {"prune": {"ratio": 0.5}, "distill": {"teacher": original, "features": ["stem"]}},
        "pruned and rounded": {"prune": {"ratio": 0.5, "criterion": "fpgm"}, "quantize": "qat"},
        "sparse": {"sparsify": {"ratio": 0.8, "rounds": 4, "end": 0.8}},
    }


@pytest.mark.parametrize("way", ways(None))
def test_a_slimmed_run_resumes_exactly_and_every_checkpoint_is_proved(run, other, original, way, no_table):
    shutil.copytree(original, start := other.with_name("start"))
    task = lambda: mp.slimmed(Pictures(), original=start, **ways(original)[way])  # noqa: E731
    go(other, task(), 15, ema_decay=0.5)
    with pytest.raises(Crash):
        go(run, task(), 15, ema_decay=0.5, hooks=[at_step(7, crash)])
    shutil.rmtree(start)
    go(run, task(), 15, ema_decay=0.5)
    assert final(run) == final(other)
    assert [(item["step"], item["checks"][-1]) for item in results(run)] == [(5, "probe"), (10, "probe"), (15, "probe")]


@pytest.mark.slow
def test_a_sidecar_scores_a_slimmed_run_and_the_table_shows_a_real_int8_file(run, original):
    task = mp.slimmed(Pictures(), original=original, prune=mp.Prune(0.5), quantize=mp.Quantize(keep=["head.3"]))
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    metrics, _ = go(run, task, when="sidecar")
    assert [item["step"] for item in results(run) if "probe" in item["checks"]] == [5, 10]
    folder = run / "export/slim/10"
    before, after = json.loads((folder / "metadata.json").read_text())["table"]
    assert before["parameters"] == sum(map(torch.numel, Net().parameters())) > 3 * after["parameters"]
    assert before["metrics"] == pytest.approx(results(original)[-1]["metrics"], abs=1e-5)
    assert after["metrics"]["loss"] == pytest.approx(metrics["loss"], abs=0.01)
    assert after["bytes"] == (folder / "model.onnx").stat().st_size and after["latency_ms"] > 0
    weights = [item for item in onnx.load(folder / "model.onnx").graph.initializer if len(item.dims) in (2, 4)]
    assert [list(item.dims) for item in weights if item.data_type != onnx.TensorProto.UINT8] == [[3, 6]]


def test_pruning_removes_the_weakest_channels_and_leaves_the_rest_as_they_were(run, other, no_table):
    model = Plain().build_model()
    with torch.no_grad():
        for tensor in (model[0].weight[::2], model[0].bias[::2], model[2].weight[:, ::2]):
            tensor.zero_()
    safetensors.torch.save_model(model, file := str(other.with_suffix(".safetensors")))
    seen, x = [], torch.randn(5, 8)
    hook = Call(start=lambda ctx: seen.append(ctx.model(x)))
    train(run, mp.slimmed(Plain(), prune={"ratio": 0.5}), 1, hooks=[hook], pretrain_weights=file)
    torch.testing.assert_close(seen[0], model(x))
    pruned = mp.load(run, Plain())
    assert (pruned[0].out_features, list(pruned[2].weight.shape)) == (8, [3, 8])


def test_layers_ratios_and_a_width_that_the_code_fixes_are_respected(run, original, no_table, capsys):
    class Fixed(Net):
        def forward(self, x):
            x = self.stem(x)
            return self.head((x + self.block(x)).reshape(-1, 16 * 36))

    task = task_with(Pictures, build_model=lambda self: Fixed())
    go(run, mp.slimmed(task, original=original, prune={"ratio": 0.5, "ratios": {"head.1": 0.25}}), 1)
    model = mp.load(run, task)
    assert [model.stem[0].out_channels, model.block[2].groups, model.head[1].out_features] == [16, 4, 9]
    assert "fixes the width of" in capsys.readouterr().err


def test_a_pruned_run_can_be_the_original_of_another(run, other, original, no_table):
    go(other, mp.slimmed(Pictures(), original=original, prune={"ratio": 0.5}), 1)
    go(run, mp.slimmed(Pictures(), original=other, quantize="qat"), 1)
    assert mp.load(run, Pictures()).stem[0].out_channels == 8


def test_sparsity_grows_to_its_ratio_and_zeros_stay_zero(run, original, no_table):
    masks = []
    hook = Call(after_step=lambda ctx: masks.append(ctx.model.head[1].weight == 0))
    spec = mp.Sparsify(0.75, initial_ratio=0.25, start=0.2, end=0.6, rounds=2, keep=["head.3"])
    go(run, mp.slimmed(Pictures(), original=original, sparsify=spec), hooks=[hook])
    assert [mask.float().mean().item() for mask in masks] == [0, 0.25, 0.25, 0.6875, 0.6875, *[0.75] * 5]
    assert all(later[earlier].all() for earlier, later in itertools.pairwise(masks))
    assert mp.load(run, Pictures()).head[3].weight.all()


def test_distillation_is_hintons_loss_and_the_checkpoint_holds_only_the_student(run, other, original, no_table):
    teacher, seen = mp.load(original, Pictures()), {}

    def expect(ctx):
        ctx.model.head[2].p = 0
        ours, theirs = ctx.model(ctx.batch[0]), teacher(ctx.batch[0])
        soft = F.kl_div((ours / 3).log_softmax(1), (theirs / 3).softmax(1), reduction="batchmean")
        seen["expected"] = 0.25 * F.cross_entropy(ours, ctx.batch[1]) + 0.75 * 9 * soft

    distill = mp.Distill(original, weight=0.75, temperature=3, teacher_task=Pictures())
    hook = Call(before_step=expect, after_step=lambda ctx: seen.update(loss=ctx.loss))
    go(run, mp.slimmed(Pictures(4), distill=distill), 1, hooks=[hook])
    torch.testing.assert_close(seen["loss"], seen["expected"].detach())
    go(other, Pictures(4), 1)
    tensors = lambda path: {file.name: file.stat().st_size for file in path.glob("checkpoints/1/*.safetensors")}  # noqa: E731
    assert tensors(run) == tensors(other)


def test_features_that_a_linear_map_explains_cost_nothing_and_noise_costs_all():
    from milepost.slim.distillation import _unexplained

    torch.manual_seed(0)
    student = torch.randn(4, 6, 20, 20)
    assert _unexplained(student, F.conv2d(student, torch.randn(9, 6, 1, 1))) < 0.01
    assert _unexplained(student, torch.randn(4, 9, 40, 40)) > 0.98


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prune": {"ratio": 1.0}}, "prune.ratio must be less than 1"),
        ({"prune": {"ratio": 0.99}}, "would leave .* none of its"),
        ({"prune": {"layers": ["stem.O"]}}, "names no convolution or linear layer. Did you mean stem.0"),
        ({"prune": {"layers": ["head.3"]}}, "can remove no channel"),
        ({"sparsify": {"ratio": 0.5, "initial_ratio": 0.6}}, "must be at most the ratio"),
        ({"quantize": {"keep": ["*"]}}, "leaves no layer"),
        ({"distill": {"teacher": "nowhere"}}, "slim.distill.teacher: .* does not exist"),
        ({}, "is required"),
    ],
)
def test_bad_settings_are_refused_before_the_run_exists(run, settings, message):
    with pytest.raises(mp.ConfigError, match=message):
        go(run, mp.slimmed(Pictures(), **settings))
    assert not Path(run, "run.json").exists()


def test_a_teacher_or_an_original_that_does_not_fit_is_refused(run, other, original):
    with pytest.raises(mp.ConfigError, match="teacher has other classes"):
        train(
            run, mp.slimmed(Pictures(classes=4), distill=mp.Distill(original, teacher_task=Pictures())), data=pictures()
        )
    with pytest.raises(mp.ConfigError, match="set teacher_task"):
        go(run, mp.slimmed(Pictures(4), distill=mp.Distill(original)))
    with pytest.raises(mp.ConfigError, match=r"slim.original must be a run of this model"):
        go(run, mp.slimmed(Pictures(4), original=original, quantize="qat"))
    labelled = lambda *labels: task_with(Pictures, describe=lambda self: {"labels": labels})  # noqa: E731
    go(other, labelled("a", "b", "c"), 1)
    with pytest.raises(mp.ConfigError, match=r"has 3 labels \(a, b, c\), and the task has 3 \(a, c, b\)"):
        go(run, mp.slimmed(labelled("a", "c", "b"), distill=mp.Distill(other)))
    assert not Path(run, "run.json").exists()


def test_another_ratio_or_another_teacher_is_refused_on_resuming(run, other, original, no_table):
    shutil.copytree(original, other)
    go(run, mp.slimmed(Pictures(), prune={"ratio": 0.5}, distill=mp.Distill(other)), 5)
    with pytest.raises(mp.ConfigError, match=r"cannot resume: .*slim.prune"):
        go(run, mp.slimmed(Pictures(), prune={"ratio": 0.6}, distill=mp.Distill(other)))
    estimator(other, Pictures()).train(pictures(), 25)
    with pytest.raises(mp.ConfigError, match=r"cannot resume: .*the teacher"):
        go(run, mp.slimmed(Pictures(), prune={"ratio": 0.5}, distill=mp.Distill(other)))


def test_a_plain_run_is_not_resumed_as_a_pruned_one(run, original):
    shutil.copytree(original, run)
    with pytest.raises(mp.ConfigError, match=r"cannot resume: .*slim.prune as None"):
        go(run, mp.slimmed(Pictures(), prune={"ratio": 0.5}), 25)
    assert final(run) == final(original)


def test_a_rounding_models_pt2_file_needs_only_torchs_own_operations(run, other, no_table):
    task, x = mp.slimmed(Plain(), quantize="qat"), 2 * torch.randn(9, 8, generator=torch.Generator().manual_seed(0))
    train(run, task, 2)
    program = torch.export.load(Path(estimator(run, task).export(other, formats="pt2"), "model.pt2"))
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    assert program.example_inputs is None
    torch.testing.assert_close(program.module()(x)[0], mp.load(run, Plain())(x))


def test_a_task_that_gives_no_file_still_ends_with_a_table(run, capsys):
    task = task_with(predict=lambda self, model, batch: model[0](batch[0]), build_metrics=lambda self: {})
    train(run, mp.slimmed(task, sparsify={}), 1)
    assert "The table is of the weights alone" in capsys.readouterr().err and (run / "export/slim/1").is_dir()


def test_a_missing_extra_and_a_name_that_slimming_needs_are_refused_before_training(run, monkeypatch):
    with pytest.raises(mp.ConfigError, match="has _teacher, which slimming would replace"):
        mp.slimmed(task_with(_teacher=lambda self: None), quantize="ptq")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(mp.ConfigError, match="onnxruntime cannot be imported"):
        train(run, mp.slimmed(Plain(), quantize="ptq"))
    assert not Path(run, "run.json").exists()


def test_two_ranks_prune_alike_and_sharding_is_refused(run, other, original, jobs):
    def work():
        wrapping._Slimmed.finish_run = lambda self, experiment: None
        seen, task = [], mp.slimmed(Pictures(), original=original, **ways(original)["pruned and taught"])
        go(run, task, 3, hooks=[Call(end=lambda ctx: seen.append(mp.fingerprint(dict(ctx.model.named_parameters()))))])
        with pytest.raises(mp.ConfigError, match="need the whole model"):
            go(other, task, config={"train_distribute": "fsdp"})
        return seen

    ranks = jobs.ranks(2, work)
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    assert ranks[0].returned() == ranks[1].returned() != []
    assert mp.load(run, Pictures()).stem[0].out_channels == 8
