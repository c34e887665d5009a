"""Halving, asking and the `sweep` section, with no trial trained."""

import itertools
import math
import random
from pathlib import Path

import pytest

import milepost as mp
from milepost.config import yaml_files
from milepost.run.sweeps import halving
from milepost.sweeping.asking import ask
from milepost.sweeping.opening import new_trial
from milepost.sweeping.plan import plan_of

RATES = "space: {lr: {min: 1e-4, max: 1, log: true}, width: {min: 8, max: 64, step: 8}, act: [relu, [a, b], null]}"


def planned(text):
    return plan_of(yaml_files.parse(text, "sweep.yaml", Path.cwd()))[0]


def played(text, score, seed=0, sweep=None):
    """Finishes the due runs in a random order. `score` gives None for a run that fails."""
    plan, order = planned(text), random.Random(seed)
    sweep = sweep or {"trials": [], "mode": "min", **plan.halving.plain()}
    while True:
        trials = sweep["trials"]
        trials += [new_trial(plan, *entry) for entry in enumerate(ask(plan, trials, "min"), len(trials))]
        if not (due := halving.due(sweep)):
            return sweep
        trial, member, rung = order.choice(due)
        if (value := score(trial["settings"] | member["settings"], rung)) is None:
            member["error"] = "diverged"
        else:
            member["scores"].append({"best_step": rung, "value": value})
            member["ended"] = rung == sweep["rungs"]


def rough(settings, rung):
    noise = random.Random(f"{settings}/{rung}").random()
    return None if noise < 0.15 else abs(math.log10(settings["lr"]) + 2) + noise / (rung + 1)


def reached(sweep):
    return [(trial["settings"]["x"], rung) for trial, rung in halving.standings(sweep)]


@pytest.mark.parametrize("more", ["", "seeds: 2", "sampler: random"])
def test_the_order_of_finishing_decides_nothing(more):
    first, *others = (played(f"{RATES}\ntrials: 20\n{more}", rough, seed) for seed in range(3))
    assert others == [first, first] and halving.standings(first)[0][1] == 2
    assert any(map(halving.error_of, first["trials"])) and halving.error_of(halving.standings(first)[-1][0])


def test_a_third_goes_on_and_one_that_fails_on_the_way_leaves_its_place():
    sweep = played(
        "space: {x: [1, 2, 3, 4, 5, 6, 7, 8, 9]}", lambda own, rung: None if (own["x"], rung) == (1, 1) else own["x"]
    )
    assert reached(sweep) == [(2, 2), (3, 1), (4, 1), *((x, 0) for x in range(5, 10)), (1, 0)]


def test_more_trials_are_those_that_a_larger_sweep_would_have_had():
    extended = played(f"{RATES}\ntrials: 27", rough, sweep=played(f"{RATES}\ntrials: 11", rough))
    whole = played(f"{RATES}\ntrials: 27", rough)
    assert [trial["settings"] for trial in extended["trials"]] == [trial["settings"] for trial in whole["trials"]]
    assert halving.value_at(halving.winner(extended), 2) <= halving.value_at(halving.winner(whole), 2)


def test_tpe_learns_from_the_first_rung_and_keeps_to_the_space():
    def distance(settings, rung=0):
        return abs(math.log10(settings["lr"]) + 3)

    sweeps = {name: played(f"{RATES}\ntrials: 40\nsampler: {name}", distance)["trials"] for name in ("tpe", "random")}
    late = {name: sum(distance(trial["settings"]) for trial in trials[16:]) for name, trials in sweeps.items()}
    assert late["tpe"] < 0.7 * late["random"]
    for lr, width, act in (trial["settings"].values() for trial in sweeps["tpe"]):
        assert 1e-4 <= lr <= 1 and len(f"{lr:e}".partition("e")[0].rstrip("0")) <= 5
        assert width in range(8, 65, 8) and type(width) is int and act in ("relu", ["a", "b"], None)


def test_a_grid_is_whole_and_in_order_or_a_sample_without_repeats():
    space = "space: {a: [1, 2, 2, true], train: {b: [x, y]}}"
    whole = [tuple(own.values()) for own in ask(planned(space), [], "min")]
    assert repr(whole) == repr(list(itertools.product([1, 2, True], "xy")))
    huge = planned(f"space: {{{', '.join(f'k{at}: [0, 1, 2]' for at in range(40))}}}\ntrials: 50")
    assert len(set(map(str, ask(huge, [], "min")))) == 50


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("trials: 3", "sweep.space is required"),
        ("space: {a: []}", r"sweep.space.a is an empty list \(sweep.yaml, line 1\)"),
        ("space: {a: {min: 2, max: 2}}", "the range is empty"),
        ("space: {a: {min: 0, max: 2, log: true}}", "needs a min above 0"),
        ("space: {a: {min: 1}}", "sweep.space.a.max is required"),
        ("space: {a: {min: 1, max: 2, lg: true}}", "Did you mean sweep.space.a.log"),
        ("space: {a: 3}", "must be a list of values, or a range"),
        ("space: {run.model_dir: [a]}", "not a setting that can be swept"),
        ("space: {a: [1]}\ntrails: 3", "Did you mean sweep.trials"),
        ("space: {a: [1]}\nhalving: maybe", "must be true, false, a factor"),
        ("space: {a: [1]}\nfolds: 1", "sweep.folds must be greater"),
        ("space: {run.seed: [1]}\nseeds: 2", "where the space has run.seed"),
        ("space: {a: {min: 1, max: 2}}\nsampler: grid", "needs a list for each"),
        ("space: {a: {min: 1, max: 2}}\ntrials: 1e9", "at most 10,000"),
    ],
)
def test_a_mistake_is_named(text, said):
    with pytest.raises(mp.ConfigError, match=said):
        planned(text)


def test_short_forms():
    assert [planned(f"space: {{a: [1]}}\nhalving: {word}").halving.plain() for word in ("off", "true", 4)] == [
        {"factor": 3, "rungs": 0},
        {"factor": 3, "rungs": 2},
        {"factor": 4, "rungs": 2},
    ]
    space = planned("space: {a: {min: 0, max: 1}, b: {min: 1, max: 4}, c: {min: 1, max: 4.0}}").space
    assert [item.whole for item in space.values()] == [False, True, False]
