#!/usr/bin/env bash
# FSDP2: weights, gradients and optimiser state are sharded. Takes trainloop's flags:
#   DEVICES=8 launch/fsdp.sh --model_name M --train_path train.jsonl --output_dir runs/a
set -euo pipefail
exec accelerate launch --config_file "$(dirname "$0")/accelerate/fsdp.yaml" \
  --num_processes "${DEVICES:-2}" --main_process_port "${PORT:-29500}" -m trainloop.finetune "$@"
