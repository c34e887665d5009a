"""A user's loop gets all that a task gets, and what cannot work is refused by name."""

import copy
import difflib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import milepost as mp
from milepost.run.directory import Run
from milepost.run.logs.event_reading import Scalars

from loop_shapes import loader, nested, network, score, seeded, update
from support import Crash, Plain, crash, eval_data, on_disk, points, results, scored, scores, train


def fit(run, steps=12, *, model=None, state=None, each=lambda session: None, data=None, config=None, **settings):
    model = model or seeded()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    config = mp.RunConfig(run, **{"save_checkpoints_steps": 4, "keep_checkpoint_max": None, **(config or {})})
    with mp.Session(config, model, state={"optimizer": optimizer, **(state or {})}, **settings) as session:
        for x, y in session.batches(data or loader(), max_steps=steps):
            session.log(loss=update(model, optimizer, x, y))
            each(session)
    return session


@pytest.mark.parametrize("when", ["sidecar", "after", "external"])
def test_every_evaluation_mode_gives_the_inline_results(run, other, when):
    fit(other, evaluate=mp.EvalSpec(score=score))
    session = fit(run, evaluate=mp.EvalSpec(score=score, when=when), config={"keep_checkpoint_max": 1})
    if when == "external":
        assert on_disk(run) == [4, 8, 12] and not session.metrics
        assert [item.step for item in mp.evaluate_run(run, mp.EvalSpec(score=score), model=network())["eval"]] == [
            4,
            8,
            12,
        ]
    else:
        assert session.metrics == scores(other)[-1][1] and session.metrics.result.step == 12
    assert scores(run) == scores(other) and on_disk(run) == [12]
    assert all(result["checks"] == ["checksums", "fingerprint", "probe"] for result in results(run))


def test_the_best_is_exported_as_a_file_that_onnxruntime_serves(run, cli, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    spec = mp.EvalSpec(score=score, name="val", exporters=mp.BestExporter(metric="accuracy", formats="onnx"))
    session, x = fit(run, evaluate=[spec]), points(7).tensors[0]
    best, model = mp.best(run), mp.load(run, model=network())
    assert session.exports["best"].endswith(f"/{best.step}") and session.metrics.keys() == {"val"}
    assert best.step == mp.status(run)["best"]["val"]["step"] and mp.fingerprint(model) == best.fingerprint
    served = onnxruntime.InferenceSession(f"{session.exports['best']}/model.onnx")
    torch.testing.assert_close(torch.from_numpy(served.run(None, {"input": x.numpy()})[0]), model(x), atol=1e-5, rtol=0)
    compared = json.loads(cli("compare", run, 4, 12, "--json")[1])
    assert compared["examples"] == 20 and compared["metrics"]["accuracy"]["interval"]
    assert cli("status", run)[0] == cli("report", run, "--output", tmp_path / "report.html")[0] == 0
    assert mp.verify(run, model=network()).ok
    assert "mp.load(path, model=Sequential(...))" in cli("export", run)[2]


def test_early_stopping_ends_the_loops_and_holds_on_the_next_call(run):
    def go():
        model, epochs = seeded(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        spec = mp.EvalSpec(score=lambda model: {"loss": 1.0}, early_stopping=mp.EarlyStopping(patience=2))
        with mp.Session(
            mp.RunConfig(run, save_checkpoints_epochs=1), model, state={"o": optimizer}, evaluate=spec
        ) as session:
            for epoch in session.epochs(50):
                epochs.append((epoch, dict(session.metrics)))
                for x, y in session.batches(loader()):
                    update(model, optimizer, x, y)
        return epochs, session.step

    assert go() == ([(0, {}), (1, {"loss": 1.0}), (2, {"loss": 1.0})], 18)
    assert go() == ([], 18) and mp.status(run)["ending"]["reason"] == "early_stopping"


def test_the_curves_have_each_step_once_across_a_failure_that_commits_nothing(run):
    config = {"save_summary_steps": 1}
    with pytest.raises(Crash):
        fit(run, each=lambda session: session.step == 7 and crash(), config=config)
    assert on_disk(run) == [4] and mp.status(run)["state"] == "failed"
    fit(run, config=config)
    assert list(Scalars(Run(run).store, "train").read()["loss"][0]) == list(range(1, 13))


def test_a_save_that_is_asked_for_comes_at_the_next_update(run):
    fit(run, each=lambda session: session.step == 3 and session.save(), config={"save_checkpoints_steps": 100})
    assert [checkpoint.step for checkpoint in mp.checkpoints(run)] == [3, 12]


def test_it_works_on_another_store():
    run = "memory://own-loop"
    assert nested(run, lambda: None, epochs=1)[2] == 6 and nested(run, lambda: None, epochs=2)[2] == 12
    assert scored(run) == [2, 4, 6, 8, 10, 12]


class Drifting(nn.Linear):
    shift = 0.0

    def forward(self, x):
        self.shift += 0.1 * self.training
        return super().forward(x) + self.shift


def test_the_proof_catches_state_outside_the_state_dict(run):
    with pytest.raises(mp.EvaluationError, match="is not the model that was trained: outputs first differ at `1`"):
        fit(run, 4, model=nn.Sequential(nn.Linear(8, 8), Drifting(8, 3)), evaluate=mp.EvalSpec(score=score))
    with pytest.raises(mp.MismatchError):
        mp.load(run, model=nn.Sequential(nn.Linear(8, 8), Drifting(8, 3)))


def test_a_model_that_is_called_only_in_parts_is_proved_through_those_calls(run):
    def parts(activation=nn.ReLU):
        return nn.ModuleDict({"body": nn.Sequential(nn.Linear(8, 4), activation()), "head": nn.Linear(4, 3)})

    model = parts()
    with mp.Session(run, model, state={"o": (optimizer := torch.optim.SGD(model.parameters(), 0.1))}) as session:
        for x, y in session.batches(loader()):
            update(lambda x: model["head"](model["body"](x)), optimizer, x, y)
    assert not any(part._forward_pre_hooks for part in model.modules())
    assert mp.fingerprint(mp.load(run, model=parts())) == mp.fingerprint(model)
    with pytest.raises(mp.MismatchError, match=r"`body\.1`"):
        mp.load(run, model=parts(nn.Tanh))


def test_a_lazy_model_and_one_that_is_updated_by_hand(run):
    def go(steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3))
        with mp.Session(run, model, evaluate=mp.EvalSpec(score=score)) as session:
            for x, y in session.batches(loader(), max_steps=steps):
                gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
                for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                    parameter.data -= 0.1 * gradient

    go(3)
    go(5)
    assert scored(run) == [3, 5]


def test_build_model_says_how_an_evaluator_makes_its_network(run):
    model = seeded()
    model.lock = threading.Lock()
    with pytest.raises(mp.ConfigError, match=r"cannot be copied.*build_model"):
        fit(run, model=model, evaluate=mp.EvalSpec(score=score))
    fit(run, model=model, evaluate=mp.EvalSpec(score=score), build_model=network)
    assert scored(run) == [4, 8, 12]


def test_a_score_function_disturbs_neither_modes_nor_generators_nor_the_count_of_steps(run, other):
    def go(path, *, meddles):
        model, chance = seeded(), torch.Generator().manual_seed(0)

        def meddling(own):
            model.eval(), torch.rand(3), torch.rand(3, generator=chance), torch.set_grad_enabled(True)
            head = nn.Linear(3, 3)
            for _ in range(2):
                update(head, torch.optim.SGD(head.parameters(), 0.1), own(points(4).tensors[0]), torch.zeros(4).long())
            return {"loss": 1}

        session = fit(
            path, model=model, state={"chance": chance}, evaluate=mp.EvalSpec(score=meddling) if meddles else None
        )
        return mp.fingerprint(model), chance.get_state().tolist(), session.step

    assert go(run, meddles=True) == go(other, meddles=False)


def test_containers_and_parameters_in_state_are_restored_where_they_stand(run):
    def go(steps, **more):
        model, temperature = seeded(), nn.Parameter(torch.ones(()))
        notes = {"history": (history := []), "temperature": temperature, "once": 1, **more}
        optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1)
        with mp.Session(run, model, state={"optimizer": optimizer, "notes": notes}) as session:
            for x, y in session.batches(loader(), max_steps=steps):
                update(lambda x: model(x) / temperature, optimizer, x, y)
                history.append(temperature.item())
                notes.pop("once", None)
        return notes

    first = copy.deepcopy(go(3))
    again = go(3, added="later")
    assert again == {**first, "added": "later"} and len(again["history"]) == 3 and again["temperature"] != 1


def test_overwrite_spares_the_run_from_a_loop_that_cannot_take_a_step(run):
    fit(run)
    with pytest.raises(RuntimeError):
        fit(run, overwrite=True, data=[(torch.zeros(2, 5), torch.zeros(2).long())])
    assert on_disk(run) == [4, 8, 12]
    fit(run, 6, overwrite=True)
    assert on_disk(run) == [4, 6]


def test_the_advice_on_a_finished_runs_new_rate_works(run):
    def go(epochs, built, later=None):
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters(), built)
        with mp.Session(run, model, state={"optimizer": optimizer}) as session:
            for _ in session.epochs(epochs):
                optimizer.param_groups[0].update({"lr": later} if later else {})
                for x, y in session.batches(DataLoader(points(10), 5)):
                    update(model, optimizer, x, y)
        return optimizer.param_groups[0]["lr"]

    go(1, 0.1)
    with pytest.raises(mp.ConfigError, match="steps or epochs, and make the change inside the loop"):
        go(1, 0.01)
    assert (go(2, 0.01), go(3, 0.1, 0.01)) == (0.1, 0.01)


@pytest.mark.parametrize(("batches", "warned"), [(1, 0), (2, 1)])
def test_a_loop_that_forgets_batches_is_warned_once(run, caplog, batches, warned):
    model = seeded()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with mp.Session(run, model, state={"optimizer": optimizer}) as session:
        for _ in session.epochs(2):
            for x, y in DataLoader(points(5 * batches), 5):
                update(model, optimizer, x, y)
    assert caplog.text.count("does not use session.batches") == warned


def test_changes_since_the_checkpoint_are_reported(run, caplog):
    fit(run, 4)
    model = seeded()
    optimizer = torch.optim.Adam(model.parameters(), 0.5)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with mp.Session(run, model, state={"optimizer": optimizer}) as session:
        for x, y in session.batches(DataLoader(points(50), 5), max_steps=5):
            update(model, optimizer, x, y)
    for words in ("has a scheduler that is not in state", "built with other settings", "examples from 36 to 50"):
        assert words in caplog.text


class Opaque:
    def state_dict(self):
        return {"lock": threading.Lock()}

    def load_state_dict(self, state): ...


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state": {"count": 3}}, r"state\['count'\] is a int, which cannot be restored in place"),
        ({"state": {"notes": {"file": Opaque()}}}, r"state\['notes'\].*file is a Opaque, which cannot be saved"),
        ({"state": {"helper": Opaque()}}, r"state\['helper'\].lock is a lock"),
        (
            {"state": {"second": torch.optim.SGD(nn.Linear(2, 5).parameters())}},
            r"\[5, 2\] that no checkpoint would hold",
        ),
        ({"evaluate": mp.EvalSpec(eval_data())}, r"EvalSpec\(score=function\)"),
        ({"evaluate": mp.EvalSpec(score=lambda model: {"accuracy": "high"})}, "gave 'accuracy' as 'high'"),
        ({"evaluate": mp.EvalSpec(score=lambda model: None)}, "returned None"),
        ({"evaluate": mp.EvalSpec(score=lambda model: (0.3, 97.0))}, "must name its scores"),
        ({"evaluate": mp.EvalSpec(score=lambda model, device: 1)}, "must take the model"),
        ({"evaluate": mp.EvalSpec(score=score, exporters=mp.BestExporter(metric="acc"))}, "has no metric 'acc'"),
        ({"data": points()}, "takes a DataLoader.*not TensorDataset"),
        ({"config": {"train_distribute": "fsdp"}}, "need a Task"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(run, settings, message):
    with pytest.raises(mp.ConfigError, match=message):
        fit(run, each=crash, **settings)
    assert not run.exists()


@pytest.mark.parametrize("own", [True, False], ids=["of the model", "of another module"])
def test_an_optimizer_that_is_stepped_and_was_not_handed_in_is_refused(run, own):
    model = seeded()
    stranger = torch.optim.RMSprop((model if own else nn.Linear(2, 2)).parameters())
    with pytest.raises(mp.ConfigError, match=r"\(RMSprop\) is stepped that was not handed in"):
        fit(run, model=model, each=lambda session: stranger.step())
    assert not on_disk(run)
    stranger.step()  # The session has stopped watching.


def test_an_optimizer_that_lives_for_one_batch_is_no_state_and_no_step(run):
    assert fit(run, each=lambda session: torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()).step == 12


def test_what_the_checkpoint_lacks_or_does_not_fit_is_refused_on_entering(run, other):
    fit(run, 4)
    with pytest.raises(mp.ConfigError, match="checkpoint 4 has no state for 'notes', only for the model, optimizer"):
        fit(run, state={"notes": {}}, each=crash)
    model = seeded()
    with pytest.raises(mp.ConfigError, match="trained with Adam, and this is SGD"):
        fit(run, model=model, state={"optimizer": torch.optim.SGD(model.parameters())}, each=crash)
    with pytest.raises(mp.ConfigError, match="trained by a loop of your own"):
        train(run)
    train(other, steps=1)
    with pytest.raises(mp.ConfigError, match="trained by a Task"):
        fit(other, model=Plain().build_model())


def test_a_loop_that_never_asks_the_session_for_batches_is_refused_at_its_first_update(run):
    model = seeded()
    optimizer = torch.optim.Adam(model.parameters())
    with (
        pytest.raises(mp.ConfigError, match="before any loop over session"),
        mp.Session(run, model, state={"o": optimizer}),
    ):
        update(model, optimizer, *next(iter(loader())))


def test_what_would_go_wrong_in_silence_is_said(run, caplog):
    model, once = seeded(), iter(loader())
    optimizer = torch.optim.Adam(model.parameters())
    with mp.Session(
        run, model, state={"o": optimizer}, evaluate=mp.EvalSpec(score=lambda own: score(model))
    ) as session:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in session.epochs(2):
            for x, y in session.batches(once):
                update(model, optimizer, x, y)
        model[0].weight.data.zero_()
    for words in (
        "never uses the model",
        "scheduler that is not in state",
        "epoch 1 had no batch",
        "change is not saved",
    ):
        assert words in caplog.text


def test_a_tensor_that_was_put_in_anothers_place_does_not_overwrite_it_on_resuming(run):
    for steps in (4, 5):
        notes = {"hidden": (constant := torch.zeros(2))}
        fit(run, steps, state={"notes": notes}, each=lambda _, notes=notes: notes.update(hidden=notes["hidden"] + 1))
    assert notes["hidden"].tolist() == [5, 5] and not constant.any()


def test_the_batches_stand_in_for_the_loader(run):
    with mp.Session(run, seeded()) as session:
        batches = session.batches(data := loader())
        assert len(batches) == 6 and batches.dataset is data.dataset and len([next(batches), *batches]) == 6


def test_two_loops_at_once_are_refused(run):
    with pytest.raises(mp.ConfigError, match="went on after another had begun"), mp.Session(run, seeded()) as session:
        list(zip(session.batches(loader(), 9), session.batches(loader(), 9), strict=True))


EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_example_differs_from_its_plain_twin_by_8_lines_and_is_in_the_readme():
    plain, own = ((EXAMPLES / f"{name}_loop.py").read_text().splitlines() for name in ("plain", "own"))
    changed = [line[2:] for line in difflib.ndiff(plain, own) if line.startswith("+ ")]
    assert len(changed) <= 8 and all(line in (EXAMPLES.parent / "README.md").read_text() for line in changed)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist")
def test_the_example_reaches_its_score(tmp_path):
    subprocess.run(
        [sys.executable, EXAMPLES / "own_loop.py"], cwd=tmp_path, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert scores(tmp_path / "runs/own_loop")[-1][1]["accuracy"] >= 0.9
