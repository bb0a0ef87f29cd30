#!/usr/bin/env bash
# One GPU, or the CPU. Takes trainloop's flags:
#   launch/single_device.sh --model_name M --train_path train.jsonl --output_dir runs/a --lora
set -euo pipefail
exec accelerate launch --config_file "$(dirname "$0")/accelerate/single_device.yaml" -m trainloop.finetune "$@"
