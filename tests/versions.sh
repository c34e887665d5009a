#!/usr/bin/env bash
# Runs the core tests in an environment of their own, under .venv. Further arguments go to pytest.
#   oldest: Python 3.11, with every dependency at the minimum that pyproject.toml declares.
#   export: the same for the export and slim extras, which need a later torch, with the tests of exporting.
#   newest: the newest Python that conda-forge has, with the newest of everything.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD/.venv/$1 uv=.venv/uv/bin/uv
extras=(examples language s3 tabular vision)
tests=(tests/{api,cli,data,evaluate,run,runtime,session,spec,state,train} tests/cluster/test_{collectives,training}.py)

case $1 in
  oldest) python=python=3.11 resolution=lowest-direct ;;
  export) python=python=3.11 resolution=lowest-direct extras=(examples export slim) tests=(tests/export) ;;
  newest) python=python resolution=highest ;; # onnxruntime's wheels come months after a new Python.
  *) echo "usage: $0 oldest|export|newest [PYTEST ARGUMENTS]" >&2 && exit 2 ;;
esac
if [ ! -x "$home/bin/python" ]; then
  command -v micromamba >/dev/null || { echo "error: micromamba must be on PATH, to install $python" >&2 && exit 2; }
  micromamba create --quiet --yes --prefix "$home" --override-channels --channel conda-forge "$python"
fi
if [ ! -x $uv ]; then
  "$home/bin/python" -m venv .venv/uv && .venv/uv/bin/python -m pip install --quiet uv
fi

# The versions are settled first, so that no tool of the tests can raise one.
$uv pip compile --quiet --python "$home" --resolution $resolution --upgrade --output-file "$home/pins.txt" \
  "${extras[@]/#/--extra=}" pyproject.toml >/dev/null
$uv pip install --quiet --python "$home" --requirement "$home/pins.txt" --editable . \
  accelerate flask flask-cors hypothesis 'moto[s3]' pytest pytest-timeout pytest-xdist schedulefree
unset PYTHONDONTWRITEBYTECODE # uv compiles nothing, and each process would compile torch again.
"$home/bin/python" -c 'import platform, torch; print("Python", platform.python_version(), "and torch", torch.__version__)'
exec "$home/bin/python" -m pytest -m 'not slow and not cluster' "${@:2}" "${tests[@]}"
