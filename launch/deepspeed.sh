#!/usr/bin/env bash
# DeepSpeed ZeRO-3; add --ds-config for another preset or a file of your own. Takes trainloop's flags:
#   DEVICES=8 launch/deepspeed.sh --model_name M --train_path train.jsonl --output_dir runs/a
set -euo pipefail
exec accelerate launch --config_file "$(dirname "$0")/accelerate/deepspeed.yaml" \
  --num_processes "${DEVICES:-2}" --main_process_port "${PORT:-29500}" -m trainloop.finetune "$@"
