# The second part of srun: sizes a step, and waits until the job's other steps leave enough resources free.

# Sets the variable $1 to the number $3, which may be empty. $2 is the option's name, for errors.
count() {
    [[ $3 =~ ^[0-9]{0,9}$ ]] || fail "--$2: '$3' is not a number"
    printf -v "$1" %s "${3:+$((10#0$3))}"
}

# Like count, for a number of GPUs written as 2, a100:2 or a100, which means one.
count_gpus() {
    if [[ $3 != *:* && $3 == *[A-Za-z]* ]]; then count "$1" "$2" 1; else count "$1" "$2" "${3##*:}"; fi
}

# Expands a host list. A script may name its own node as hostname does, and not by the worker's name.
named_hosts() {
    local hosts host
    hosts=$(expand_hosts "$1") || exit
    for host in $hosts; do
        [[ $host == "$HOSTNAME" || $host == "${HOSTNAME%%.*}" ]] && host=${_hosts[0]}
        echo "$host"
    done
}

choose_candidates() {
    local node first only='' without=''
    count first relative "${given[relative]}"
    only=$(named_hosts "${given[nodelist]}") && without=$(named_hosts "${given[exclude]}") || exit
    for node in $only; do
        [[ " ${_hosts[*]} " == *" $node "* ]] || fail "$node is not one of this job's nodes"
    done
    candidates=()
    for ((node = first; node < ${#_hosts[@]}; node++)); do
        [[ $only && $'\n'$only$'\n' != *$'\n'${_hosts[node]}$'\n'* ]] && continue
        [[ $'\n'$without$'\n' == *$'\n'${_hosts[node]}$'\n'* ]] || candidates+=("$node")
    done
}

# Turns --tres-per-task and --tres-bind into the older options that mean the same.
read_tres() {
    local one
    for one in ${given[tres-per-task]//,/ }; do
        case $one in
        cpu[=:]*) given["cpus-per-task"]=${one#cpu?} ;;
        gres[/:]gpu[=:]*) one=${one#gres?gpu?} && given["gpus-per-task"]=${one/=/:} ;;
        *) fail "dibs does not support --tres-per-task=$one" ;;
        esac
    done
    case ${given[tres-bind]} in
    '') ;;
    gres/gpu:*) given["gpu-bind"]=${given[tres-bind]#*:} ;;
    *) fail "dibs does not support --tres-bind=${given[tres-bind]}" ;;
    esac
}

size_step() {
    local per_node slot gres=,${given[gres]},
    read_tres
    count nodes nodes "${given[nodes]%-*}"
    count ntasks ntasks "${given[ntasks]}"
    count per_node ntasks-per-node "${given[ntasks-per-node]}"
    count cpus cpus-per-task "${given[cpus-per-task]:-${SRUN_CPUS_PER_TASK:-${SLURM_CPUS_PER_TASK:-1}}}"
    [[ $ntasks && $per_node && ! $nodes ]] && ((per_node)) && nodes=$(((ntasks + per_node - 1) / per_node))
    : "${nodes:=${#candidates[@]}}"
    ((nodes && nodes <= ${#candidates[@]})) || fail "it needs $nodes nodes, and may use ${#candidates[@]}"
    [[ $ntasks || $per_node || ! ${given[nodes]}${given[nodelist]} ]] || per_node=$SLURM_NTASKS_PER_NODE
    [[ $ntasks ]] || count ntasks ntasks "${per_node:+$((per_node * nodes))}"
    [[ $ntasks ]] || count ntasks ntasks "${SLURM_NTASKS:-$nodes}"
    ((ntasks)) || fail "--ntasks must be more than 0"
    ((nodes > ntasks)) && nodes=$ntasks
    counts=()
    for ((slot = 0; slot < nodes; slot++)); do counts+=($((ntasks / nodes + (slot < ntasks % nodes)))); done
    capacity=$((_cpus > _tasks[0] ? _cpus : _tasks[0]))
    if ((counts[0] * cpus > capacity)); then
        # Only a request made to srun itself is refused as too large, and not a value that srun inherited.
        [[ ! ${given[overcommit]} ]] && { ((counts[0] > capacity)) || [[ ${given[cpus-per-task]} ]]; } &&
            fail "More processors requested than permitted: $((counts[0] * cpus)) on a node that has $capacity"
        cpus=0
    fi

    count_gpus task_gpus gpus-per-task "${given[gpus-per-task]}"
    count_gpus node_gpus gpus-per-node "${given[gpus-per-node]}"
    [[ $gres == ,none, ]] && node_gpus=0
    [[ $gres =~ ,(gres[:/])?gpu(:([^,]*))?, ]] && count_gpus node_gpus gres "${BASH_REMATCH[3]:-1}"
    if [[ ${given[gpus]} ]]; then
        count_gpus node_gpus gpus "${given[gpus]}"
        node_gpus=$(((node_gpus + nodes - 1) / nodes))
    fi
    [[ $task_gpus$node_gpus ]] || count_gpus task_gpus gpus-per-task "$SLURM_GPUS_PER_TASK"
    binding=${given[gpu-bind]:-$SLURM_GPU_BIND} sharers=1
    binding=${binding#verbose,}
    case $binding in
    '' | none | closest) ;;
    per_task:*) count task_gpus gpu-bind "${binding#*:}" ;;
    single:[1-9]*) task_gpus=1 && count sharers gpu-bind "${binding#*:}" ;;
    *) fail "dibs does not support --gpu-bind=$binding" ;;
    esac
    (($(gpus_for "${counts[0]}") <= ${#_devices[@]})) || fail "it needs more GPUs than the job has on a node"
}

gpus_for() { echo $((node_gpus ? node_gpus : task_gpus * (($1 + sharers - 1) / sharers))); }

refuse_what_would_differ() {
    local program magic
    case ${given[distribution]%%[:,]*} in
    '' | block | cyclic | \*) ;;
    *) ((nodes == 1)) || fail "dibs does not support --distribution=${given[distribution]}" ;;
    esac
    if [[ ${given[container-image]} ]]; then
        has_python || fail "--container-image needs the worker's Python, which this job cannot run"
    elif [[ ${given[container-mounts]}${given[container-workdir]} ]]; then
        fail "--container-mounts and --container-workdir need --container-image"
    fi
    ((ntasks > 1)) || return
    [[ ${given[mpi]:-none} =~ ^(none|pmi2)$ ]] ||
        fail "dibs does not support --mpi=${given[mpi]}; use mpirun, or --mpi=pmi2 if the program uses MPICH"
    # Open MPI needs PMIx, unless it was built with Slurm's PMI-2 library.
    [[ ${given[mpi]:-$SLURM_MPI_TYPE} =~ ^(none|pmi2)$ || ${given[container-image]} ]] && return
    program=$(type -P -- "$1") && read -rn4 magic <"$program" && [[ $magic == $'\177ELF' ]] &&
        grep -qaE 'libmpi[a-z_]*\.so\.40' "$program" && fail "dibs cannot start the Open MPI program $1; use mpirun"
}

# Sets `chosen` to the step's nodes and `places` to the GPUs on each. Fails if too little is free.
find_resources() {
    local file node used taken place free need
    local -a busy=() busy_gpus=()
    for file in "$_folder"/held/*; do
        [[ $sharing ]] && break
        is_held "$file" || continue
        while read -r node used taken; do
            ((busy[node] += used))
            busy_gpus[node]+=,$taken,
        done <"$file"
    done 2>/dev/null
    chosen=() places=()
    for node in "${candidates[@]}"; do
        ((busy[node] + counts[${#chosen[@]}] * cpus <= capacity)) || continue
        need=$(gpus_for "${counts[${#chosen[@]}]}") free=
        for ((place = 0; place < ${#_devices[@]} && need; place++)); do
            [[ ${busy_gpus[node]} == *,$place,* ]] || { free+=,$place && ((need--)); }
        done
        ((need)) && continue
        chosen+=("$node") places+=("${free#,}")
        ((${#chosen[@]} == nodes)) && return
    done
    return 1
}

take_resources() {
    local slot
    sharing=${given[overlap]}$SLURM_OVERLAP$SLURM_STEP_ID
    # A step that shares holds nothing, but its file tells hold.sh that it runs.
    [[ $sharing ]] && find_resources && true >"$_folder/held/$$" && return
    {
        flock 8 2>/dev/null
        until find_resources; do sleep 0.1; done
        for slot in "${!chosen[@]}"; do
            echo "${chosen[slot]} $((counts[slot] * cpus)) ${places[slot]}"
        done >"$_folder/held/$$"
    } 8>"$_folder/turn"
}

read_time() {
    local text=${given[time]:-0} days=0 parts
    [[ $text =~ ^([0-9]+-)?[0-9]+(:[0-9]+){0,2}$ ]] || fail "--time: '$text' is not a time"
    IFS=: read -ra parts <<<"${text#*-}"
    [[ $text == *-* ]] && days=${text%-*}
    [[ $text == *-* || ${#parts[@]} == 3 ]] || parts=(0 "${parts[@]}")
    minutes=$((10#$days * 1440 + 10#${parts[0]} * 60 + 10#0${parts[1]} + (10#0${parts[2]} + 59) / 60))
}
