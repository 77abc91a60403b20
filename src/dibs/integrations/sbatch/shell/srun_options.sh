# The first part of srun: reads its options into `given`, and leaves the command in the arguments.

environment=()
while IFS= read -rd '' entry; do environment+=("$entry"); done </proc/$$/environ
PATH=/usr/bin:/bin:$PATH

declare -A given=() short=(
    [A]=account [B]=extra-node-info [C]=constraint [c]=cpus-per-task [D]=chdir [e]=error [G]=gpus
    [i]=input [J]=job-name [K]=kill-on-bad-exit [k]=no-kill [l]=label [m]=distribution [N]=nodes [n]=ntasks
    [O]=overcommit [o]=output [p]=partition [Q]=quiet [q]=qos [r]=relative [s]=oversubscribe [t]=time
    [u]=unbuffered [v]=verbose [W]=wait [w]=nodelist [X]=disable-status [x]=exclude [E]=preserve-env
    [V]=version
)
# Each list has two alphabetical runs. The options in the second run are accepted, but have no effect.
valued=(
    chdir container-env container-image container-mounts container-workdir cpus-per-task distribution error
    exclude export gpu-bind gpus gpus-per-node gpus-per-task gres input
    mpi nodelist nodes ntasks ntasks-per-node open-mode output relative time tres-bind tres-per-task
    accel-bind account comment constraint cores-per-socket cpu-bind cpu-freq cpus-per-gpu extra-node-info
    gpu-freq gres-flags hint job-name jobid mem mem-bind mem-per-cpu mem-per-gpu network ntasks-per-core
    ntasks-per-socket partition qos reservation sockets-per-node threads-per-core wait
)
plain=(
    container-entrypoint container-mount-home kill-on-bad-exit label overcommit overlap pty unbuffered version
    container-entrypoint-log container-writable disable-status exact exclusive external-launcher
    no-container-entrypoint no-container-mount-home no-container-remap-root no-kill oom-kill-step oversubscribe
    preserve-env propagate quiet verbose whole
)

# Sets `name` to the option of which $1 is the name or a prefix.
find_option() {
    local one found=()
    name=${1//_/-}
    [[ $name == tasks-per-node ]] && name=ntasks-per-node
    for one in "${valued[@]}" "${plain[@]}"; do
        [[ $one == "$name" ]] && return
        [[ $one == "$name"* ]] && found+=("$one")
    done
    ((${#found[@]} == 1)) || fail "dibs does not support --$1"
    name=${found[0]}
}

while [[ $1 == -?* ]]; do
    word=$1
    shift
    [[ $word == -- ]] && break
    if [[ $word == --* ]]; then
        word=${word#--}
        find_option "${word%%=*}"
        value=${word#*=} attached=
        [[ $word == *=* ]] && attached=1
    else
        name=${short[${word:1:1}]} value=${word:2} attached=${word:2}
        [[ $name ]] || fail "dibs does not support ${word:0:2}"
        if [[ $value && $name != kill-on-bad-exit && " ${plain[*]} " == *" $name "* ]]; then
            set -- "-$value" "$@"
            attached=
        fi
    fi
    if [[ ! $attached && " ${valued[*]} " == *" $name "* ]]; then
        (($#)) || fail "--$name needs a value"
        value=$1
        shift
    elif [[ ! $attached ]]; then
        value=1
    fi
    [[ $name == container-mounts || $name == container-env ]] && value=${given[$name]},$value
    [[ $name == container-image && ! $value ]] && fail "--$name needs a value"
    given[$name]=$value
done
[[ ${given[version]} ]] && exec echo "slurm 22.05.8" # Open MPI's mpirun chooses its options by this number.
[[ ${given[mpi]} == list ]] && exec printf 'MPI plugin types are...\n\tnone\n\tpmi2\n'
: "${given[distribution]:=$SLURM_DISTRIBUTION}"
(($#)) || fail "there is no command to run"
