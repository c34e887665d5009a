#!/usr/bin/env bash
# Installs a wheel of the last commit, and then that commit by its git URL, outside the checkout. Each runs the demo.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
"$root/.venv/bin/python" -m build --wheel --outdir dist clone >/dev/null
mv clone/examples/digits.yaml .
rm -rf clone
python3 -m venv venv

for requirement in "$(echo dist/*.whl)[examples]" "git+file://$root"; do
  venv/bin/pip install --quiet "$requirement"
  venv/bin/milepost train digits.yaml --overwrite --json |
    venv/bin/python -c 'import json, sys; assert json.load(sys.stdin)["metrics"]["eval"]["accuracy"] >= 0.95'
  venv/bin/milepost report runs/digits --output report.html
  venv/bin/pip uninstall --quiet --yes milepost
  echo "ok: $requirement"
done
