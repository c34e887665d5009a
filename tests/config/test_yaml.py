import pytest

import milepost as mp
from milepost.config import yaml_files
from milepost.config.load import load_experiment

MINIMAL = "task: {kind: images}\ndata: {train: sklearn:digits/train, eval: sklearn:digits/test}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, head=MINIMAL, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes((head + text).encode(encoding))
        return load_experiment(tmp_path / "job.yaml", overrides)

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  optimiser: {lr: 1}",
            r"^train.optimiser is not a setting \(job.yaml, line 4\). Did you mean train.optimizer\?$",
        ),
        ("train: {optimizer: {lrr: 1}}", r"train.optimizer.lrr is not a setting .* Did you mean train.optimizer.lr\?"),
        ("trian: {}", r"trian is not a setting \(job.yaml, line 3\). Did you mean train\?"),
        (
            "train:\n  max_steps: 1\n  max_steps: 2",
            r"train.max_steps is set twice \(job.yaml, line 4, and job.yaml, line 5\)",
        ),
        ("train: {max_steps: many}", r"train.max_steps must be a whole number, not 'many' \(job.yaml, line 3\)"),
        ("train: {batch_size: 0}", r"train.batch_size must be greater than 0"),
        ("train: 5", "train must be a mapping"),
        ("train: {compile: 2}", "train.compile must be a boolean"),
        ("train: {optimizer: adamm}", "Did you mean adam"),
        ("eval: {exporters: [{kind: best, metrik: loss}]}", r"exporters.metrik is not a setting"),
        ("eval: {exporters: bset}", "Did you mean best"),
        ("eval: {sets: {test: {steps: 1}}}", "eval.sets.test is not a setting"),
        (
            "eval: {early_stopping: {metric: loss}}",
            "eval.early_stopping.patience or patience_steps or threshold is required",
        ),
        ("run:\n  model_dir: ${MILEPOST_UNSET}/a", r"MILEPOST_UNSET is not set \(job.yaml, line 4\)"),
        ("run:\n\tseed: 1", "line 4, is not valid YAML.*Indent with spaces"),
        ("run: !!python/object/apply:os.getpid []", "tags are not supported"),
        ("base: job.yaml", "is its own base"),
        ("base: gone.yaml", "gone.yaml, the base of job.yaml, does not exist"),
        ("run: " + "[" * 5000, "nested more than"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "over 200,000 values",
        ),
        ("run: &loop {seed: *loop}", "nested more than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(mp.ConfigError, match=message):
        load(text)


def test_values_follow_the_settings_types(load):
    experiment = load(
        "task: {kind: images, classes: [no, 010, 1e3, true, 1.10]}\n"
        "data: {train: sklearn:digits, eval: sklearn:digits}\n"
        "train: {optimizer: {lr: 1e-3}, max_steps: 1e3, compile: False, ema_warmup: no}\neval: {name: 007}",
        head="",
    )
    spec = experiment.train_spec
    assert experiment.task.classes == ["no", "010", "1e3", "true", "1.10"] and experiment.eval_specs[0].name == "007"
    assert (spec.optimizer.lr, spec.max_steps, spec.compile, spec.ema_warmup) == (0.001, 1000, False, False)


def test_bases_and_overrides_each_take_effect_and_paths_are_relative_to_where_they_stand(load, tmp_path, monkeypatch):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "one.yaml").write_text(
        "run: {model_dir: out, seed: 1, save_checkpoints_steps: 5}\ntrain: {optimizer: sgd}"
    )
    (tmp_path / "shared" / "two.yaml").write_text("run: {seed: ${SEED}}\ntrain: {clip_norm: 1, ema_decay: 0.5}")
    monkeypatch.setenv("SEED", "2")
    monkeypatch.chdir(tmp_path.parent)
    text = "base: [shared/one.yaml, shared/two.yaml]\ntrain: {clip_norm: 3}\nrun:\n"
    experiment = load(
        text, "train.optimizer.lr=5e-2", "train.ema_decay=null", "run.save_checkpoints_secs=9", "train.resume=a #b"
    )
    config, spec = experiment.config, experiment.train_spec
    assert (config.model_dir, config.seed) == (str(tmp_path / "shared" / "out"), 2)
    assert (config.save_checkpoints_steps, config.save_checkpoints_secs) == (None, 9)
    assert (spec.optimizer, spec.clip_norm, spec.ema_decay) == (mp.OptimizerSpec("sgd", lr=0.05), 3, None)
    assert spec.resume == str(tmp_path.parent / "a #b")
    with pytest.raises(mp.ConfigError, match=r"run.sed is not a setting \(-o run.sed\)"):
        load(text, "run.sed=1")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_saves_it_works(load, encoding):
    assert load("# Café\r\nrun:\r\n  seed: 3\r\n", encoding=encoding).config.seed == 3


def test_text_pasted_from_a_web_page_works(load):
    assert load("run:\n\xa0\xa0seed:\xa03\n").config.seed == 3


def test_several_sets_share_settings_and_the_first_gets_the_exporter(load):
    head = "task: images\ndata: {train: sklearn:digits, eval: {val: sklearn:digits/test, seen: sklearn:digits/train}}\n"
    val, seen = load("eval: {when: after, sets: {seen: {steps: 2}}}", head=head).eval_specs
    assert [(spec.name, spec.when, spec.steps, len(spec.exporters)) for spec in (val, seen)] == [
        ("val", "after", None, 1),
        ("seen", "after", 2, 0),
    ]


def test_the_resolved_config_gives_itself_again(load):
    head = "task: {kind: images, classes: [a, '010', '$${X}', 'None', é]}\n"
    head += "data: {train: sklearn:digits, eval: sklearn:digits}\n"
    text = "train: {hooks: dump_parameters}\n"
    text += "eval: {keep_best: accuracy, exporters: [final, {kind: latest, exports_to_keep: 2}]}"
    first = load(text, head=head)
    again = load(first.resolved, head="")
    assert again.resolved == first.resolved and again.task.classes == ["a", "010", "${X}", "None", "é"]


def test_an_escaped_character_is_joined_and_half_of_one_is_refused(tmp_path):
    assert yaml_files.parse('name: "\\ud83d\\ude00"', "a.yaml", tmp_path).value["name"].value == "😀"
    with pytest.raises(mp.ConfigError, match=r"half of a character \(a.yaml, line 1\)"):
        yaml_files.parse('base: "\\ud800"', "a.yaml", tmp_path)
