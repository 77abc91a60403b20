#!/bin/bash
#SBATCH --gres=gpu:a100:2
#SBATCH -n 2 -N 1
#SBATCH --mem-per-gpu=200M
echo "$CUDA_VISIBLE_DEVICES $SLURM_GPUS_ON_NODE $SLURM_JOB_GPUS $SLURM_MEM_PER_GPU"
srun -l printenv CUDA_VISIBLE_DEVICES | sort
srun -l --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort
meet='touch met$0; until [ -e met1 -a -e met2 ]; do sleep 0.05; done; echo $CUDA_VISIBLE_DEVICES'
(for i in 1 2; do srun -n1 --exact --gres=gpu:1 sh -c "$meet" $i & done; wait) | sort
for asked in --gres=gpu:a100:2 --gres=gpu:a100 --gpus=a100; do
    srun -n1 "$asked" sh -c 'echo $CUDA_VISIBLE_DEVICES $SLURM_GPUS_ON_NODE'
done
