#!/bin/bash
#SBATCH --ntasks=4 --cpus-per-task=2
echo "$SLURM_JOB_NUM_NODES $SLURM_TASKS_PER_NODE $SLURM_JOB_CPUS_PER_NODE"
srun bash -c 'echo $SLURM_PROCID $SLURM_NODEID' | sort
