#!/usr/bin/env bash
# Ray Train, on the cluster at $RAY_ADDRESS or else a local one. Takes trainloop's flags:
#   DEVICES=8 launch/ray.sh --model_name M --train_path train.jsonl --output_dir /shared/runs/a
set -euo pipefail
exec python -m trainloop.ray_train --num-devices "${DEVICES:-2}" "$@"
