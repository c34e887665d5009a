"""The options that come from TF Object Detection's and PaddleDetection's programs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from milepost.errors import ConfigError


def _option(name: str, text: str, *more: str, **settings: Any) -> Any:
    """With underscores, as those programs spell it, and with dashes."""
    names = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *more])
    return typer.Option(*names, help=text, **settings)


def _count_of(name: str, text: str) -> Any:
    return _option(name, text, min=1, metavar="N")


ConfigFlag = Annotated[Path | None, _option("pipeline_config_path", "The same as CONFIG.", "--config", "-c")]
NumTrainSteps = Annotated[int | None, _count_of("num_train_steps", "Sets train.max_steps.")]
CheckpointEveryN = Annotated[int | None, _count_of("checkpoint_every_n", "Sets run.save_checkpoints_steps.")]
CheckpointDir = Annotated[str | None, _option("checkpoint_dir", "Only evaluate this run, to its end.", metavar="RUN")]
EvalTimeout = Annotated[
    float | None, _option("eval_timeout", "How long that waits without a trainer: 3600.", min=0, metavar="SECONDS")
]
EvalOnTrainData = Annotated[bool, _option("eval_on_train_data", "Score the training set.", "--eval_training_data")]
SampleEval = Annotated[int | None, _count_of("sample_1_of_n_eval_examples", "Score one image in N.")]
SampleTrain = Annotated[int, _count_of("sample_1_of_n_eval_on_train_examples", "The same for the training set.")]
NumWorkers = Annotated[int | None, _count_of("num_workers", "Accepted. A cluster is found without it.")]
RecordSummaries = Annotated[
    bool, typer.Option("--record_summaries/--no-record_summaries", help="Write training's summaries.")
]
UseTpu = Annotated[bool, typer.Option("--use_tpu", hidden=True)]
LogToStderr = Annotated[bool, typer.Option("--alsologtostderr", "--logtostderr", hidden=True)]

Eval = Annotated[
    bool | None, typer.Option("--eval/--no-eval", help="Evaluate while training. On, except for a Paddle config.")
]
Amp = Annotated[bool, _option("amp", "Compute in fp16.", "--fp16")]
Fleet = Annotated[bool, _option("fleet", "Accepted. A cluster is found without it.")]
EnableCe = Annotated[bool, _option("enable_ce", "Sets run.seed to 0.")]
UseVdl = Annotated[bool | None, typer.Option("--use_vdl/--no-use_vdl", help="Write VisualDL logs.")]
VdlLogDir = Annotated[str | None, _option("vdl_log_dir", "Where: vdl_log_dir/scalar.", metavar="DIR")]
SlimConfig = Annotated[
    Path | None, _option("slim_config", "Prune, quantise or distil as this file says.", metavar="FILE")
]
Classwise = Annotated[bool, _option("classwise", "Add each class's AP.")]
JsonEval = Annotated[bool, _option("json_eval", "Score the bbox.json in --output_eval, and run no model.")]
OutputEval = Annotated[
    Path | None, _option("output_eval", "Write the last step's boxes there as bbox.json.", metavar="DIR")
]


def refuse_paddle_weights(name: str, path: str | None) -> None:
    if path and (path.endswith(".pdparams") or Path(f"{path}.pdparams").exists()):
        raise ConfigError(f"{name} names a Paddle checkpoint, which cannot be loaded. Name one that Milepost wrote.")
