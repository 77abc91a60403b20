#!/bin/bash
#SBATCH --ntasks-per-node=4 --mem-per-cpu=100
show='echo $SLURM_STEP_ID $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS $SLURM_GTIDS'
srun bash -c "$show" | sort
srun -n2 -c 2 -l bash -c "$show \$SLURM_CPUS_PER_TASK" | sort
srun --ntasks 2 --output=task-%s-%t.txt --chdir sub bash -c 'basename $PWD'
srun -n3 bash -c 'exit $((SLURM_PROCID * 2))' 2>/dev/null
echo "highest $?"
srun -n1 no-such-program 2>/dev/null
echo "missing $?"
srun -n9 true 2>/dev/null || echo "too many"
srun -n2 -K bash -c '((SLURM_PROCID)) && exit 1; sleep 100' 2>/dev/null || echo "ended together"
srun -n2 cat <sub/old.in
echo piped | srun -n1 cat
srun -n1 --export=KEPT,SET=step /bin/sh -c 'echo $KEPT $SET ${DROPPED-dropped}'
for i in 1 2 3; do
    srun -Q -n1 -c3 --exclusive bash -c 'mkdir alone && sleep 0.2 && rmdir alone && echo alone' &
done
wait
