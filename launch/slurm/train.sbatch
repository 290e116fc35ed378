#!/usr/bin/env bash
# An elastic run with one worker on each GPU. It outlives a lost node, and saves and continues when
# it is preempted or comes to its time limit. From the checkout's root:
#
#   sbatch launch/slurm/train.sbatch --config run.yaml
#
# The arguments go to `hvdclip train`, and the words in LAUNCH_FLAGS to `hvdclip launch`.
#SBATCH --job-name=hvdclip
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -uo pipefail

read -ra flags <<<"${LAUNCH_FLAGS:-}"
"${VENV:-.venv}/bin/hvdclip" launch --backend slurm "${flags[@]}" -- train "$@" &
launcher=$!

# Slurm requeues a preempted job by itself. At the time limit, this script must request it.
out_of_time=
trap 'out_of_time=yes; kill -TERM $launcher' USR1
trap 'kill -TERM $launcher' TERM

# A trap ends `wait` early, while the launcher is still saving.
while kill -0 $launcher 2>/dev/null; do wait $launcher; done
wait $launcher
code=$?

if [ -n "$out_of_time" ] && [ $code = 143 ]; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
