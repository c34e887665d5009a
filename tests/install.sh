#!/usr/bin/env bash
# Installs the last commit outside the checkout: as a wheel with no extra, then with each, and then by its git URL.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
"$root/.venv/bin/python" -m build --wheel --outdir dist clone >/dev/null
mv clone/examples/digits.yaml .
cp -R clone/tests/released/format-1/tasks/data clone/tests/released/format-2/{chat,pairs.jsonl} .
rm -rf clone
python3 -m venv venv
export PATH="$work/venv/bin:$PATH" WANDB_MODE=offline WANDB_ERROR_REPORTING=false MLFLOW_DISABLE_TELEMETRY=true
wheel=$(echo dist/*.whl)
pip install --quiet "$wheel"

echo 'task: {kind: language, context: 8, width: 8, layers: 1, heads: 2}
data: {train: data/text.txt, eval: data/text.txt}' >text.yaml
echo 'task: {kind: detection, backbone: test_efficientnet, pretrained: false, size: 64}
data: data/boxes.json' >boxes.yaml
echo '{task: {kind: images, size: 8}, data: data/pictures}' >pictures.yaml
echo '{task: {kind: language, model: ./chat, lora: {}}, data: pairs.jsonl}' >chat.yaml
train="milepost train --overwrite --model-dir run -o train.max_steps=2"
$train --config text.yaml

# Each command must fail and name its extra, and work once that is installed. An extra comes before any that includes it.
while read -r extra command; do
  if output=$(eval "$command" 2>&1 </dev/null) || [[ $output != *"\`$extra\` extra"* ]]; then
    echo "without $extra: $output" && exit 1
  fi
  pip install --quiet "$wheel[$extra]" </dev/null
  eval "$command" </dev/null
  echo "ok: $extra"
done <<LIST
sweep milepost sweep text.yaml --model-dir sweep -o train.max_steps=2 sweep.trials=2 'sweep.space={task.dropout: {min: 0, max: 0.5}}'
tabular milepost data data/table.csv
export $train --config text.yaml && milepost export run --format onnx
hub python -c "from milepost.errors import require; require('huggingface_hub', 'hub')"
vision $train --config boxes.yaml
slim $train slim.prune=0.3 --config pictures.yaml
language $train --config chat.yaml
detr $train task.model=rt_detr task.channels=32 --config boxes.yaml
examples $train --config digits.yaml
wandb $train train.hooks=wandb --config text.yaml
mlflow python -c "import milepost as mp; mp.MLflow(); import mlflow"
visualdl $train run.vdl_log_dir=vdl --config text.yaml
s3 python -c "from milepost.storage.opening import open_files; open_files('s3://bucket/run')"
ray python -c "from milepost.errors import require; require('ray', 'ray'); import milepost.launch.ray_client"
LIST

pip uninstall --quiet --yes milepost
pip install --quiet "milepost[examples,export,vision,tabular] @ git+file://localhost$root"
milepost train digits.yaml --json | python -c 'import json, sys; assert json.load(sys.stdin)["metrics"]["eval"]["accuracy"] >= 0.95'
milepost report runs/digits --output report.html
echo "ok: git URL"
