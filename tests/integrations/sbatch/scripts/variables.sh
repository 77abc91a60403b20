#!/bin/bash
# A comment, and then a blank line.

#SBATCH -J "two words" --ntasks=2   # a trailing comment
#SBATCH -c2
#SBATCH --mem 1gb
##SBATCH --mem=3G
  #SBATCH --job-name=indented
#SBATCH --time=0-1 --partition=main --mail-type=NONE
set -eu
#SBATCH --nodes=2
for name in JOB_NAME NTASKS NPROCS CPUS_PER_TASK CPUS_ON_NODE JOB_CPUS_PER_NODE MEM_PER_NODE NNODES \
    JOB_NUM_NODES TASKS_PER_NODE PROCID LOCALID NODEID GTIDS JOB_PARTITION JOB_UID JOB_USER NTASKS_PER_NODE \
    ARRAY_TASK_ID RESTART_COUNT GPUS_ON_NODE MEM_PER_CPU; do
    echo "$name=$(printenv "SLURM_$name" || echo unset)"
done
[[ $SLURM_SUBMIT_DIR == "$PWD" && $SLURM_JOBID == "$SLURM_JOB_ID" && $SLURM_TASK_PID == "$$" ]]
[[ $(scontrol show hostnames "$SLURM_JOB_NODELIST") == "$SLURMD_NODENAME" ]]
scontrol show hostnames 'gpu[08-10,3],atlas,r[1-2]n[1-2]'
scontrol show job "$SLURM_JOB_ID" | grep -o 'NumCPUs=[0-9]*'
printf '<%s>' "${0##*/}" "$@"
echo error >&2
cat
exit 3
