# The functions that a job's launcher and its srun both need. All the scripts in this folder use only bash
# 4.2 and the basic utilities, because a job may be unable to reach any Python.

fail() {
    echo "${0##*/}: error: $*" >&2
    exit 1
}

# Whether `"$DIBS_PYTHON" -EP -m MODULE` can run a module of dibs. The worker names its Python in that variable,
# but a container, a sandbox or the job's account may hide it. A yes is kept, since asking starts Python.
has_python() {
    [[ -x $DIBS_PYTHON ]] || return
    [[ -e $_folder/has_python ]] || { "$DIBS_PYTHON" -EP -c 'import dibs' &>/dev/null && true >"$_folder/has_python"; }
}

# Waits for process $1. Unlike wait, this is not ended by a trapped signal.
await() {
    local status
    while wait "$1"; status=$?; ((status > 128)) && kill -0 "$1"; do :; done
    # The process may have ended while the trap ran.
    ((status > 128)) && { wait "$1"; status=$?; }
    return "$status"
} 2>/dev/null

# Whether the srun that made the file $1 in held/ still runs.
is_held() { [[ -e $1 ]] && kill -0 "${1##*/}" 2>/dev/null; }

# Opens a folder, which makes an NFS client drop its cached list of the files that are missing there.
refresh() { true 2>/dev/null <"${1:-$_steps}"; }

# Fills the filename pattern $1 for step $2, task $3 and node $4.
file_name() {
    local rest=$1 name='' value width
    [[ $rest == *\\* ]] && printf %s "${rest//\\/}" && return
    while [[ $rest =~ ^([^%]*)%([0-9]*)(.)(.*)$ ]]; do
        name+=${BASH_REMATCH[1]} width=$((10#0${BASH_REMATCH[2]})) rest=${BASH_REMATCH[4]}
        ((width > 10)) && width=10
        case ${BASH_REMATCH[3]} in
        %) value=% ;;
        A) printf -v value %0*d "$width" "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" ;;
        a) printf -v value %0*d "$width" "${SLURM_ARRAY_TASK_ID:-4294967294}" ;;
        b) printf -v value %0*d "$width" $((${SLURM_ARRAY_TASK_ID:-4294967294} % 10)) ;;
        r) printf -v value %0*d "$width" "${SLURM_RESTART_COUNT:-0}" ;;
        S) printf -v value s%010dR%02d "$SLURM_JOB_ID" "${SLURM_RESTART_COUNT:-0}" ;;
        j) printf -v value %0*d "$width" "$SLURM_JOB_ID" ;;
        J)
            printf -v value %0*d "$width" "$SLURM_JOB_ID"
            [[ $2 == batch ]] || value+=.$2
            ;;
        s) if [[ $2 == batch ]]; then value=$2; else printf -v value %0*d "$width" "$2"; fi ;;
        t) printf -v value %0*d "$width" "$3" ;;
        n) printf -v value %0*d "$width" "${4:-0}" ;;
        N) value=${_hosts[${4:-0}]} ;;
        u) value=$SLURM_JOB_USER ;;
        x) value=$SLURM_JOB_NAME ;;
        *) value=%${BASH_REMATCH[2]}${BASH_REMATCH[3]} ;;
        esac
        name+=$value
    done
    printf %s "$name$rest"
}

# Creates the file $1, and empties it unless $2 is 1.
open_file() {
    [[ $1 != ?*/* || -d ${1%/*} ]] || mkdir -p -- "${1%/*}"
    if (($2)); then true >>"$1"; else true >"$1"; fi || fail "cannot write its output to $1"
}

# Sends signal $1 to every task that this node runs for step $2, which may be a pattern. With $3, it
# goes only to the task that has this process id.
signal_tasks() {
    local task
    # shellcheck disable=SC2231 # The step may be a pattern.
    for task in "$_folder"/running/$2.${3:-*}; do
        # A task on the terminal has no group of its own, and gets INT from the terminal.
        kill -"$1" -- -"${task##*.}" || [[ $1 == INT ]] || kill -"$1" "${task##*.}"
    done
} 2>/dev/null

# Runs this node's tasks of step $1, and returns the highest of their exit statuses. Bash can make no sockets,
# so for a step with PMI this starts the PMI server, which calls it again with a socket for each task.
run_tasks() {
    local step=$1 sockets=("${@:2}") line lines=() pids=() pid status highest=0
    trap : TERM INT HUP QUIT USR1 USR2
    if [[ -e $_steps/$step/pmi && ! $2 ]] && has_python; then
        # shellcheck disable=SC2016 # The new shell expands these.
        "$DIBS_PYTHON" -EP -m dibs.integrations.sbatch.pmi "$_steps/$step" "$_node" \
            "$BASH" -pc '. "$0"; "$@"' "$_folder/job.sh"
        return
    fi
    mapfile -t lines <"$_steps/$step/tasks.$_node"
    for line in "${lines[@]}"; do
        eval "set -- $line"
        if (($1 == 0 && _node == 0)); then run_task "$step" "$@" <&0 & else run_task "$step" "$@" & fi
        pids+=($!)
        [[ ${sockets[0]} ]] && eval "exec ${sockets[0]}>&-" && sockets=("${sockets[@]:1}")
    done
    for pid in "${pids[@]}"; do
        await "$pid"
        status=$?
        ((status > highest)) && highest=$status
    done
    return "$highest"
}

# Runs one task. The arguments are the step, the task, its GPUs as positions among this node's, its input,
# output and error files, its label, and then its variables. Its PMI socket is the first of `sockets`.
run_task() {
    local step=$1 task=$2 places=$3 label=$7 place devices='' pid status copier='' timer='' no_pmi='' socket
    trap : TERM INT HUP USR1 USR2
    if [[ ${sockets[0]} ]]; then
        eval "exec 19>&${sockets[0]}"
        for socket in "${sockets[@]}"; do eval "exec $socket>&-"; done
    elif [[ -e $_steps/$step/pmi ]]; then
        # MPI_Init writes to this file and fails to read it. With no PMI_FD, it would make a world of one task.
        no_pmi=$_folder/no-pmi.$step.$task
        exec 19>"$no_pmi"
    fi
    [[ ! $4 ]] || exec <"$4" || return
    [[ ! $5 ]] || exec >>"$5" || return
    [[ ! $6 ]] || exec 2>>"$6" || return
    shift 7
    if [[ $places ]]; then
        for place in ${places//[,-]/ }; do devices+=,${_devices[place]}; done
        set -- "$@" "CUDA_VISIBLE_DEVICES=${devices#,}"
    fi
    if [[ $label ]]; then
        local pipes=$_folder/label.$step.$task
        mkfifo "$pipes".{1,2}
        put_label "$label" <"$pipes.1" 19>&- &
        put_label "$label" <"$pipes.2" >&2 19>&- &
        exec >"$pipes.1" 2>"$pipes.2"
    elif [[ -e $_steps/$step/lines ]]; then
        exec > >(trap '' TERM INT HUP USR1 USR2; exec 19>&-; copy_lines 9>&-)
        copier=$!
    fi
    # In a process group of its own, all of a task gets each signal. But such a group cannot read a terminal.
    [[ -t 0 ]] || set -m
    (
        trap - INT QUIT
        exec env -i "${_of_node[@]}" "$BASH" -p "$_steps/$step/command" "$@" "SLURM_TASK_PID=$BASHPID"
    ) <&0 9>&- &
    pid=$!
    exec 19>&- # Only the task holds its PMI socket, so that the server sees which task ends first.
    if [[ -e $_steps/$step/minutes ]]; then
        set -m
        end_at_limit "$step" "$pid" </dev/null >/dev/null 2>&9 &
        timer=$!
    fi
    set +m
    true >"$_folder/running/$step.$pid"
    [[ -e $_steps/$step/failed ]] && signal_tasks KILL "$step"
    await "$pid"
    status=$?
    {
        kill -KILL -- -"$pid" ${timer:+-"$timer"}
        [[ $timer ]] && await "$timer"
    } 2>/dev/null
    # A task in a container leaves the command that removes it.
    [[ -e $_folder/after.$pid ]] && "$BASH" -p "$_folder/after.$pid" &>/dev/null && rm "$_folder/after.$pid"
    if [[ -s $no_pmi ]]; then
        echo "srun: error: ${_hosts[_node]}: the job cannot run its worker's Python, so srun has no PMI; use mpirun" >&9
        status=$((status ? status : 1))
    fi
    if [[ -s $no_pmi ]] || { ((status)) && [[ -e $_steps/$step/together ]]; }; then
        true >>"$_steps/$step/failed"
        signal_tasks KILL "$step"
    fi
    rm -f "$_folder/running/$step.$pid" ${no_pmi:+"$no_pmi"}
    if [[ $label ]]; then
        exec >/dev/null 2>&1
        wait
        rm -f "$pipes".{1,2}
    elif [[ $copier ]]; then
        exec >/dev/null
        # A daemon that the task left may hold the pipe open.
        for _ in {1..200}; do { kill -0 "$copier" 2>/dev/null && sleep 0.01; } || break; done
    fi
    ((status)) && echo "srun: error: ${_hosts[_node]}: task $task: Exited with exit code $status" >&9
    return "$status"
} 9>&2

# Ends the task of step $1 whose process is $2, once the step's --time is over.
end_at_limit() {
    trap '' INT HUP USR1 USR2
    sleep "$(<"$_steps/$1/minutes")m" || return
    echo "srun: error: *** STEP $SLURM_JOB_ID.$1 ON ${_hosts[_node]} CANCELLED DUE TO TIME LIMIT ***" >&2
    signal_tasks TERM "$1" "$2"
    sleep 30 && signal_tasks KILL "$1" "$2"
}

# Copies like cat, but writes whole lines, so that the lines of different tasks are not mixed.
copy_lines() {
    if hash stdbuf sed 2>/dev/null; then LC_ALL=C stdbuf -oL sed ''; else cat; fi
}

put_label() {
    local line
    trap '' TERM INT HUP USR1 USR2
    while IFS= read -r line || [[ $line ]]; do printf '%s%s\n' "$1" "$line"; done
}

# Prints each host of a list such as gpu[01-03,7],atlas.
expand_hosts() {
    local rest=$1 one part number
    while [[ $rest =~ ^[,[:space:]]*(([^][,[:space:]]|\[[^][]*\])+)(.*)$ ]]; do
        one=${BASH_REMATCH[1]} rest=${BASH_REMATCH[3]}
        if [[ ! $one =~ ^([^[]*)\[([^]]*)\](.*)$ ]]; then
            echo "$one"
            continue
        fi
        set -- "${BASH_REMATCH[@]:1}"
        for part in ${2//,/ }; do
            [[ $part =~ ^[0-9]{1,9}(-[0-9]{1,9})?$ ]] || fail "$one is not a list of hosts"
            local first=${part%-*} last=${part#*-}
            for ((number = 10#$first; number <= 10#$last; number++)); do
                printf -v part %0*d "${#first}" "$number"
                expand_hosts "$1$part$3"
            done
        done
    done
    [[ $rest != *[][]* ]] || fail "$rest is not a list of hosts"
}
