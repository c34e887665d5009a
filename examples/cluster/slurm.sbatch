#!/bin/bash
# Synchronous training on two nodes, one rank for each GPU. It was not run on a real cluster.
# Submit it with `sbatch` from a folder that all nodes share, with `milepost` on PATH.
#SBATCH --job-name=milepost-digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Three minutes before the limit, --signal reaches the ranks, but not this script. They save, and exit with 143.
# --wait=0 keeps srun from killing the chief, which may still be evaluating when the other ranks are done.
srun --wait=0 milepost train examples/digits.yaml --model-dir runs/digits
code=$?

# The same command resumes. 1 is a lost peer, but also an error that would come again, so those attempts are bounded.
# 137 is a rank that was killed, since srun reports the highest code.
if ((code == 143 || ((code == 1 || code == 137) && ${SLURM_RESTART_COUNT:-0} < 5))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
