# The first process of a job: unpacks the script and its commands, and runs the script as slurmd would.
# This code comes after the job's settings and common.sh. Global names begin with _, so that they do not
# overwrite the script's variables.

_own_path=$PATH
PATH=/usr/bin:/bin:$PATH
_serial=$DIBS_SBATCH_SERIAL _limit_s=$DIBS_SBATCH_LIMIT_S

make_folder() {
    local parent
    for parent in "${TMPDIR:-/tmp}" /tmp /var/tmp /dev/shm "$PWD"; do
        _folder=$(mktemp -d "$parent/dibs-sbatch.XXXXXX" 2>/dev/null) || continue
        : >"$_folder/slurm_script" && chmod 700 "$_folder/slurm_script"
        # The file is not executable if the file system is mounted noexec.
        [[ $_folder == /* && -x $_folder/slurm_script ]] && return
        rm -rf "$_folder"
    done
    fail "there is no temporary folder in which the script may run; set TMPDIR to one"
}

unpack() {
    local part name
    mkdir "$_folder"/{bin,held,running,steps}
    for ((part = 0; part < _parts; part++)); do
        name=DIBS_SBATCH_SCRIPT_$part
        printf %s "${!name}"
    done >"$_folder/slurm_script" || fail "cannot write to $_folder"
    for name in srun sacct salloc sbatch scancel scontrol sinfo squeue; do
        part=DIBS_SBATCH_SCONTROL
        [[ $name == srun ]] && part=DIBS_SBATCH_SRUN
        printf '#!%s -p\n. %q\n%s' "$BASH" "$_folder/job.sh" "${!part}" >"$_folder/bin/$name"
    done
    chmod 700 "$_folder"/bin/*
    # A script that was submitted by a task of srun has inherited that task's place in an MPI program.
    unset "${!DIBS_SBATCH@}" PMI_{FD,RANK,SIZE,JOBID} PMIX_NAMESPACE
    export DIBS_SBATCH_FOLDER=$_folder
    # By this file, enter.sh and the installed srun know the folder of their own attempt.
    true >"$_folder/attempt.$DIBS_KEEPER.$DIBS_JOB_ID.$DIBS_TASK_INDEX.$DIBS_ATTEMPT"
}

describe_job() {
    local name cpus=${DIBS_CPU%.*}
    HOSTNAME=$(uname -n) # The inherited value may be the submitter's.
    export SLURM_SUBMIT_DIR=${SLURM_SUBMIT_DIR:-$PWD} SLURM_SUBMIT_HOST=${SLURM_SUBMIT_HOST:-$HOSTNAME}
    _cpus=$((cpus > 0 ? cpus : 1)) _node=0 _hosts=("${HOSTNAME%%.*}") _steps=$_folder/steps
    IFS=, read -ra _devices <<<"$CUDA_VISIBLE_DEVICES"
    if ((${#_tasks[@]} > 1)); then
        IFS=, read -ra _hosts <<<"$DIBS_NODES"
        _node=$DIBS_TASK_INDEX _steps=$PWD/.dibs-sbatch-$DIBS_JOB_ID-$DIBS_ATTEMPT
        # These variables describe one process for each node, so they would mislead srun's tasks.
        unset RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE NODE_RANK NNODES MASTER_ADDR MASTER_PORT "${!PET_@}"
    fi
    export SLURM_JOB_ID=$DIBS_JOB_ID
    if [[ $SLURM_ARRAY_TASK_COUNT ]]; then
        export SLURM_ARRAY_JOB_ID=$DIBS_JOB_ID SLURM_ARRAY_TASK_ID=$DIBS_TASK_INDEX
        SLURM_JOB_ID=${_serial:-$((DIBS_JOB_ID * _indices + DIBS_TASK_INDEX))}
    fi
    # As in Slurm, a job with no time limit is said to end in a year.
    printf -v SLURM_JOB_START_TIME '%(%s)T' -1
    export SLURM_JOB_START_TIME SLURM_JOB_END_TIME=$((SLURM_JOB_START_TIME + (_limit_s ? _limit_s : 365 * 86400)))
    SLURM_JOB_NODELIST=$(IFS=, && echo "${_hosts[*]}")
    export SLURM_JOBID=$SLURM_JOB_ID SLURM_JOB_NODELIST SLURM_NODELIST=$SLURM_JOB_NODELIST
    export SLURMD_NODENAME=${_hosts[_node]} SLURM_CPUS_ON_NODE=$_cpus SLURM_JOB_CPUS_PER_NODE=$_cpus
    ((${#_hosts[@]} == 1)) || SLURM_JOB_CPUS_PER_NODE+="(x${#_hosts[@]})"
    export SLURM_JOB_UID=$UID SLURM_JOB_GID=${GROUPS[0]} SLURM_JOB_USER=${USER:-$(id -un 2>/dev/null)}
    ((_planned_cpus && _planned_cpus != _cpus)) && _share_cpus=1
    ((_share_cpus)) && export SLURM_CPUS_PER_TASK=$((_cpus > _tasks[0] ? _cpus / _tasks[0] : 1))
    ((_fill_cpus)) && export SLURM_TASKS_PER_NODE=$SLURM_JOB_CPUS_PER_NODE
    ((DIBS_ATTEMPT > 1)) && export SLURM_RESTART_COUNT=$((DIBS_ATTEMPT - 1))
    ((DIBS_MEM)) && [[ ! $SLURM_MEM_PER_CPU$SLURM_MEM_PER_GPU ]] && export SLURM_MEM_PER_NODE=$((DIBS_MEM >> 20))
    ((DIBS_MEM)) && [[ $SLURM_MEM_PER_CPU == [1-9]* ]] && SLURM_MEM_PER_CPU=$(((DIBS_MEM >> 20) / _cpus))
    ((${#_devices[@]})) && export SLURM_GPUS_ON_NODE=${#_devices[@]} SLURM_JOB_GPUS=$CUDA_VISIBLE_DEVICES
    # MPICH's mpirun would give every node the first one's CUDA_VISIBLE_DEVICES. Its srun passes on the rest.
    ((${#_devices[@]} && ${#_hosts[@]} > 1)) && export HYDRA_ENV=${HYDRA_ENV:-none}
    _of_node=("CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES" "HOSTNAME=$HOSTNAME")
    for name in "${!DIBS_@}"; do _of_node+=("$name=${!name}"); done
    _output=$(file_name "$_output" batch 0) _error=$(file_name "$_error" batch 0)
    _command=$1 _workdir=$PWD
    {
        declare -p _folder _cpus _node _hosts _steps _devices _tasks _of_node _output _error _command _workdir
        declare -p _append
        declare -f
    } >"$_folder/job.sh"
}

# Makes this node's SLURM_TMPDIR at $1. The path is the same on every node, since scripts pass it to srun.
make_scratch() {
    [[ ! $SLURM_TMPDIR || $SLURM_TMPDIR == */dibs-sbatch.*.tmp ]] || return 0 # The user has named their own.
    export SLURM_TMPDIR=$1
    mkdir -m 700 -- "$1" 2>/dev/null && _scratch=$1
    [[ ! -e $1 || (-O $1 && ! -L $1) ]] || fail "its SLURM_TMPDIR $1 belongs to another account"
}

# Adds the variables of a login shell to those that the job was given, as Slurm does after --export=NONE.
load_login_environment() {
    local _entry _name
    # shellcheck disable=SC2016 # The login shell expands $0.
    timeout -s KILL 120 env -i HOME="$HOME" USER="$USER" LOGNAME="$USER" PATH="$_own_path" \
        "$BASH" -lc '/usr/bin/env -0 >"$0"' "$_folder/login" </dev/null &>/dev/null ||
        echo "sbatch: warning: a login shell failed, so the job lacks the variables that it sets" >&2
    [[ -e $_folder/login ]] && while IFS= read -rd '' _entry; do
        _name=${_entry%%=*}
        if [[ $_name == PATH ]]; then
            [[ $_login == keep_path ]] || _own_path=${_entry#*=}
        elif [[ $_name == BASH_FUNC_* ]]; then
            printenv -- "$_name" >/dev/null || _functions+=("$_entry")
        elif [[ $_name =~ ^[A-Za-z_][A-Za-z0-9_]*$ && ($_name == SHELL || ! ${!_name+set}) ]]; then
            export "${_entry?}"
        fi
    done <"$_folder/login"
}

# Sets descriptor $1 to write both to the file $2 and to the job's log on descriptor $3.
copy_output() {
    open_file "$2" "$_append"
    if [[ $2 == /dev/* && $2 != /dev/shm/* ]]; then
        eval "exec $1>>\"\$2\""
    else
        eval "exec $1> >(trap '' TERM INT HUP; exec tee -a -- \"\$2\" >&$3 3>&-)"
        _copiers+=($!)
    fi
}

# Keeps srun and scontrol on the script's PATH, although a login shell and some scripts set PATH anew.
# shellcheck disable=SC2016 # The single quotes hold code to write out.
keep_commands_on_path() {
    local file
    # The braces keep these lines out of the trace of bash -x.
    {
        if [[ $BASH_ENV ]]; then
            printf 'BASH_ENV=%q\n[[ ! -r $BASH_ENV ]] || . "$BASH_ENV"\n' "$BASH_ENV"
        else
            echo '{ unset BASH_ENV; } 2>/dev/null'
        fi
        printf '{ [[ $PATH == %q:* ]] || PATH=%q:$PATH; } 2>/dev/null\n' "$_folder/bin" "$_folder/bin"
        printf 'command_not_found_handle() { [[ ! -f %q/$1 ]] || exec %q/"$@"\n' "$_folder/bin" "$_folder/bin"
        echo 'echo "$0: line ${BASH_LINENO[0]}: $1: command not found" >&2; return 127; }'
        # A submitter's shell may lack the function `module`, although the worker has Lmod or Environment Modules.
        for file in /etc/profile.d/{,z00_,00-}{lmod,modules}.sh; do
            [[ -r $file ]] || continue
            printf '{ declare -F module || module() { unset -f module; . %q; module "$@"; }; } &>/dev/null\n' "$file"
            break
        done
    } >"$_folder/start.sh"
    export BASH_ENV=$_folder/start.sh
}

warn() {
    local running=("$_folder"/running/*)
    [[ $_warned == script ]] || signal_tasks "$_signal" '*'
    if [[ $_script && ($_warned == script || ($_warned == either && ! -e ${running[0]})) ]]; then
        kill -"$_signal" "$_script" 2>/dev/null
    fi
}

run_script() {
    local first interpreter status
    read -r first <"$_folder/slurm_script"
    read -r interpreter _ <<<"${first#??}"
    [[ ! $interpreter || -e $interpreter ]] || fail "its interpreter $interpreter is missing on $DIBS_WORKER"
    [[ $_login ]] && load_login_environment
    [[ $first == *bash* ]] && keep_commands_on_path
    [[ $_input ]] && { exec <"$(file_name "$_input" batch 0)" || fail "cannot read its --input"; }
    copy_output 3 "$_output" 1
    if [[ $_error == "$_output" || $_error -ef $_output ]]; then exec 4>&3; else copy_output 4 "$_error" 2; fi
    (
        trap - INT QUIT
        export PATH=$_folder/bin:$_own_path SLURM_TASK_PID=$BASHPID
        # shellcheck disable=SC2016 # The single quotes hold code for enter.sh.
        { echo 'unset $(compgen -e)' && declare -px; } >"$_folder/variables.sh" && true >"$_folder/started"
        exec ${_functions:+/usr/bin/env "${_functions[@]}"} "$_folder/slurm_script" "$@"
    ) <&0 >&3 2>&4 3>&- 4>&- &
    _script=$!
    exec 3>&- 4>&-
    await "$_script"
    status=$?
    # Waits for the output to be copied, since a container would kill the copiers when this process ends.
    # The wait is short, because processes that the script left running may hold their pipes open.
    for _ in {1..100}; do
        kill -0 "${_copiers[@]}" 2>/dev/null || break
        sleep 0.005
    done
    return "$status"
}

# Waits for the job's other nodes, which communicate through its working folder. Each node writes a random
# word that this one echoes, so that files left by an earlier job mislead nobody.
meet_other_nodes() {
    local node word
    { rm -rf "$_steps" && mkdir -m 700 "$_steps"; } || fail "a job on many nodes must be able to write to $PWD"
    echo "$SLURM_TMPDIR" >"$_steps/scratch"
    for ((node = 1; node < ${#_hosts[@]}; node++)); do
        until refresh && read -r word 2>/dev/null <"$_steps/here.$node"; do pause_for_node "$node"; done
        echo "$word" >"$_steps/echoed.$node"
    done
    for ((node = 1; node < ${#_hosts[@]}; node++)); do
        until refresh && [[ -e $_steps/serving.$node ]]; do pause_for_node "$node"; done
    done
}

serve_first_node() {
    local word=$$.$RANDOM.$RANDOM echoed message step signal
    until [[ $echoed == "$word" ]]; do
        pause_for_node 0
        [[ -O $_steps && ! -L $_steps ]] || continue
        { echo "$word" >"$_steps/here.$_node" && refresh && read -r echoed <"$_steps/echoed.$_node"; } 2>/dev/null
    done
    make_scratch "$(<"$_steps/scratch")"
    echo >"$_steps/serving.$_node"
    while refresh && [[ -e $_steps/echoed.$_node && ! -e $_folder/ending ]]; do
        for message in "$_steps/to.$_node".*; do
            IFS=. read -r _ _ step signal <<<"${message##*/}"
            { [[ -e $message ]] && rm "$message"; } || continue
            if [[ $signal == BEGIN ]]; then
                (
                    run_tasks "$step" >>"$_steps/$step/out.$_node" 2>>"$_steps/$step/err.$_node"
                    echo $? >"$_steps/$step/status.$_node"
                ) 2>/dev/null &
            else
                signal_tasks "$signal" "$step"
            fi
        done
        sleep 0.1
    done 2>/dev/null
}

pause_for_node() {
    [[ -e $_folder/ending ]] && exit 143
    ((SECONDS < _meeting_s)) ||
        fail "$PWD is not shared with ${_hosts[$1]}, and srun reaches other nodes through it; use --cwd"
    sleep 0.1
}

clean_up() {
    trap '' TERM # The end of another node may bring a TERM during the clean-up.
    rm -rf "$_folder" ${_scratch:+"$_scratch"}
    ((_node)) || rm -rf "$_steps" 2>/dev/null
}

SECONDS=0 _node=0 _steps='' _script='' _scratch='' _copiers=() _functions=()
make_folder
trap clean_up EXIT
trap 'true >"$_folder/ending"' TERM
[[ $_signal ]] && trap warn USR1
unpack
describe_job "$1"
shift
if ((_node)); then
    serve_first_node
    exit 0
fi
make_scratch "$_folder.tmp"
((${#_hosts[@]} == 1)) || meet_other_nodes
run_script "$@"
