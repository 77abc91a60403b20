#!/bin/sh
#SBATCH --array=2-9:3%2
#SBATCH --job-name=sweep -o %x_%A_%3a.out
#SBATCH -e %x.%a.%u.%%.%n.%t.%s.err
#SBATCH --mem-per-cpu=64
echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_STEP "$@"
echo $SLURM_ARRAY_TASK_COUNT $SLURM_MEM_PER_CPU ${SLURM_NTASKS-unset} ${SLURM_CPUS_PER_TASK-unset} >&2
mkdir -p ids && mkdir ids/$((SLURM_JOB_ID + 0))
