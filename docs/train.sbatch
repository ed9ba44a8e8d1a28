#!/bin/bash
# Trains any recipe on Slurm, through preemptions, time limits and stalls, until the run is finished:
#
#   sbatch --nodes 4 docs/train.sbatch recipes/picotron_tp/train.py runs/llama --config llama3_8b --train_path ...
#
# The arguments are the training script, the run's folder (on a file system that every node sees) and the script's
# flags. Ladle's docs/slurm.md explains the rest.
#SBATCH --job-name=ladle
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
script=${1:?give the training script} run=${2:?give the run folder}
shift 2
python=${PYTHON:-.venv/bin/python}

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# When Slurm ends the job, it sends SIGTERM to this shell too. Catch it, and keep waiting while the ranks save.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

recorded() { stat -c %y "$run/run.yaml" 2>/dev/null; }
before=$(recorded)

# Start one task per GPU, without torchrun, which would kill the ranks 30 seconds into a save.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' rank \
    "$python" "$script" --output_dir "$run" "$@"
status=$?

# Ranks that were asked to stop save and exit with 0, so requeue the job. An error is not retried: it would recur.
again=$((status == 0))

# After a stall the ranks exit with 124, but srun may report a rank that it killed instead. So ask run.yaml too.
if [ $status -eq 124 ] || { [ "$(recorded)" != "$before" ] && grep -q "^  status: .\?timed out" "$run/run.yaml"; }; then
    newest=$(ls -v "$run/checkpoints" 2>/dev/null | grep -x 'step-[0-9]*' | tail -n 1)
    stall="job $SLURM_JOB_ID stalled after ${newest:-its start}"
    echo "$stall" | tee -a "$run/stalls.txt" >&2
    again=$(($(grep -cxF "$stall" "$run/stalls.txt") < 3))  # The third time from one checkpoint, it is not bad luck.
fi
if [ $again -eq 1 ] && [ ! -e "$run/finished" ] && ! $ended_by_slurm; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
