#!/usr/bin/env bash
# Installs the committed code from a wheel and from a git URL, each into a new environment outside the checkout.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
"$checkout/.venv/bin/python" -m build --wheel --outdir dist source >/dev/null

for source in "$scratch"/dist/*.whl "git+file://$checkout"; do
  rm -rf environment runs
  "${PYTHON:-python3}" -m venv environment
  environment/bin/pip install --quiet --no-compile --constraint source/constraints.txt "$source"
  environment/bin/grpo-guard demo --steps 2
  test -s runs/demo/guarded/guard/report.html
  environment/bin/grpo-guard train --config source/recipes/addition.yaml --max_steps 2
  test -s runs/addition/model.safetensors
  echo "Installed and ran: $source"
done
