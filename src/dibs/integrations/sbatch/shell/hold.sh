#!/bin/bash -p
# The script of a job that holds an allocation, whose steps come through tunnels. To release the allocation,
# write the job's exit status to the file `released`, and send URG, which is harmless before the trap is set.

PATH=/usr/bin:/bin:$PATH
# shellcheck disable=SC1091 # The launcher writes it.
. "$DIBS_SBATCH_FOLDER/job.sh"

leave_if_released() {
    [[ -s $_folder/released ]] || return
    kill "$sleeper"
    exit "$(<"$_folder/released")"
}

# A keeper sends no TERM to what came through a tunnel, and kills it when this script ends. So this waits for
# each step's srun, which outlasts the tasks on this node while it copies the output of the other nodes.
end_steps() {
    local step
    signal_tasks TERM '*'
    while compgen -G "$_folder/running/*" >/dev/null; do sleep 0.1; done
    for step in "$_folder"/held/*; do
        while is_held "$step"; do sleep 0.1; done
    done
    exit 143
}

sleep 2147483647 &
sleeper=$!
trap leave_if_released URG
trap end_steps TERM
leave_if_released
while true; do wait "$sleeper" || kill -0 "$sleeper" 2>/dev/null || end_steps; done
