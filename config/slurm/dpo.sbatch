#!/bin/bash
# From the clone:  sbatch config/slurm/dpo.sbatch config/dpo_base.py --dpo_beta=5.0
# On GPUs:         sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=4 config/slurm/dpo.sbatch ...
#SBATCH --job-name=dpo
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

exec bash "${NANOPREF_DIR:-.}/config/slurm/launch.sh" train_dpo.py "$@"
