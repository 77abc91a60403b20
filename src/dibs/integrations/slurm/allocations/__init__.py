"""What `salloc` and `srun` share. An allocation is a batch job, whose own srun runs its steps."""
