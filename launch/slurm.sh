#!/usr/bin/env bash
# One task per GPU, on any number of nodes that share the output folder. Takes trainloop's flags:
#   sbatch launch/slurm.sh --model_name M --train_path train.jsonl --output_dir /shared/runs/a --fsdp
#SBATCH --job-name=trainloop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit, SLURM signals the ranks. Allow for one update and one save.
#SBATCH --signal=USR1@600
set -uo pipefail

is_stopped() {
  python -c '
import sys
from pathlib import Path
from trainloop.config.flags import parse_config
sys.exit(not Path(parse_config(sys.argv[1:]).run.output_dir, "STOP").expanduser().exists())' "$@"
}

if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ] && is_stopped "$@"; then  # while it waited in the queue
  exit 75
fi

# srun starts the ranks itself, so no launcher stands between them and the signal.
# --resume starts from step 0 the first time, so the same line serves every requeue.
# Once one rank has ended, the rest get two minutes. Killing them at once would turn their status 75 into 137.
srun --kill-on-bad-exit=0 --wait=120 python -m trainloop.finetune --resume "$@" &
step=$!
trap 'kill -USR1 "$step"' USR1
wait "$step"
status=$?
while kill -0 "$step" 2>/dev/null; do  # a trapped signal ends `wait` early
  wait "$step"
  status=$?
done

if [ "$status" -eq 75 ] && ! is_stopped "$@"; then  # saved, and not finished
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
