#!/bin/bash
#SBATCH --nodes=2
#SBATCH --tasks-per-node=2
#SBATCH --gpus-per-node=a100:1
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
echo "${#nodes[@]} $SLURM_NNODES $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_JOB_CPUS_PER_NODE ${RANK-unset}$LOCAL_RANK"
export FIRST=${nodes[0]} SAID=$'two\nlines'
show='echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS $SLURM_STEP_TASKS_PER_NODE $SAID'
show+=' $CUDA_VISIBLE_DEVICES ${PWD##*/} $([[ $SLURMD_NODENAME == $FIRST ]] && echo first || echo second)'
cd sub
srun bash -c "$show" | sort
srun -m cyclic bash -c "$show" | sort
srun -n3 bash -c "$show" 2>/dev/null | sort
srun -N1 -n1 -w "${nodes[1]}" bash -c "$show; greet afar; cat; echo error >&2" <old.in 2>../far.err
srun sh -c 'printf "whole "; sleep 0.2; echo line'
srun -N1 -n2 printf 'no newline, '
srun bash <<'END' | sort
echo "here $SLURM_PROCID"
END
srun -n2 bash -c 'exit $((SLURM_NODEID * 5))' 2>/dev/null
echo "highest $?"
for node in 0 1; do
    srun -n2 --kill-on-bad-exit=1 bash -c "((SLURM_NODEID == $node)) && exit 1; sleep 100" 2>/dev/null ||
        echo "ended together"
done
exit 4
