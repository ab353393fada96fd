#!/bin/bash
# sbatch examples/train.sbatch --data_dir /data/photos --out_dir /scratch/photos
# Submit the same line again to resume.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" python scripts/image_train.py "$@"
