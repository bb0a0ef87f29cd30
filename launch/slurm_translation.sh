#!/usr/bin/env bash
# Translation at its default sizes, up to 1,024 rows an update, on four nodes. Run it on the login node:
#   launch/slurm_translation.sh MODEL TRAIN.json TEST.json OUTPUT_DIR [further flags]
set -euo pipefail
usage="give MODEL TRAIN.json TEST.json OUTPUT_DIR"

# slurm.sh does the rest: one rank per GPU, a save before the time limit, and requeueing.
sbatch --job-name=translation --nodes=4 "$(dirname "$0")/slurm.sh" \
  --task translation --model-name "${1:?$usage}" --train-path "${2:?$usage}" --test-path "${3:?$usage}" \
  --output-dir "${4:?$usage}" --fsdp --eval-steps 100 --max-test-rows 1024 --export-best "${@:5}"
