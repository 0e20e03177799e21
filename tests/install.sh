#!/usr/bin/env bash
# Installs the committed code from a wheel and from a git URL, each into a new environment outside the checkout.
# There is no constraints file, so pip takes the releases that a user would get today.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
"$checkout/.venv/bin/python" -m build --wheel --outdir dist source >/dev/null

echo "question,answer" > questions.csv
for number in $(seq 2 17); do
  echo "What is $number plus 3?,#### $((number + 3))" >> questions.csv
done

for source in "$scratch"/dist/*.whl "git+file://$checkout"; do
  rm -rf environment runs wandb
  "${PYTHON:-python3}" -m venv environment
  environment/bin/pip install --quiet --no-compile "$source"
  environment/bin/grpo-guard demo --steps 2
  test -s runs/demo/guarded/guard/report.html
  # This recipe has routing, adaptive beta and GSPO.
  WANDB_MODE=offline environment/bin/grpo-guard train --config source/recipes/smollm2_gsm8k_lora.yaml \
    --dataset_name questions.csv --dataset_config null --report_to wandb --max_steps 4 --max_completion_length 96 \
    --num_generations 4 --gradient_accumulation_steps 2 --refill_rounds 0
  test -s runs/smollm2_gsm8k_lora/adapter_model.safetensors
  for run in runs/smollm2_gsm8k_lora wandb/latest-run; do
    environment/bin/grpo-guard report "$run" | tee verdict.txt
    grep -q "Guard verdict at step 4" verdict.txt
    if grep -q "guard\." verdict.txt; then exit 1; fi
  done
  echo "Installed and ran: $source"
done
