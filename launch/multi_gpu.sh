#!/usr/bin/env bash
# DDP: every process holds the whole model. Takes trainloop's flags:
#   DEVICES=8 launch/multi_gpu.sh --model_name M --train_path train.jsonl --output_dir runs/a
set -euo pipefail
exec accelerate launch --config_file "$(dirname "$0")/accelerate/multi_gpu.yaml" \
  --num_processes "${DEVICES:-2}" --main_process_port "${PORT:-29500}" -m trainloop.finetune "$@"
