#!/usr/bin/env bash
# One run on several hosts, one process per GPU. The run folder must be on a shared file system.
#   sbatch launch/slurm.sbatch --data=data/mine --out=runs/mine --batch_size=4096
#SBATCH --job-name=morec
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
set -euo pipefail
# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task from sbatch.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" morec train --distributed "$@"
