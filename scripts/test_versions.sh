#!/usr/bin/env bash
# Runs the tests on other versions of torch and transformers. Needs uv.
# Usage: scripts/test_versions.sh oldest|newest [pytest's arguments]
set -euo pipefail
cd "$(dirname "$0")/.."

environment=.venv-$1
pins=tests/versions/$1.txt
shift

test -d "$environment" || uv venv --quiet --python "${PYTHON:-python3}" "$environment"
grep -vE '^(torch|transformers|tokenizers|huggingface_hub)==' constraints.txt | cat - "$pins" >"$environment/pins.txt"
uv pip install --quiet --python "$environment" --constraint "$environment/pins.txt" --editable ".[dev,vision]"
uv pip install --quiet --python "$environment" --constraint "$environment/pins.txt" --no-deps openenv
OMP_NUM_THREADS=1 "$environment/bin/pytest" "$@"
