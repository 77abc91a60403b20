#!/bin/bash -l
#SBATCH --export=ALL,SET=given,KEPT=replaced
#SBATCH --output=sub/old.txt
echo "$KEPT $SET $DROPPED $name $step"
greet there
srun bash -c 'echo $name $step; greet again'
