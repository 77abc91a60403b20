# The last part of srun: writes down what each task of a step is to run, starts the tasks and waits for
# them.

number_step() {
    read -r step 2>/dev/null <"$_folder/last-step"
    until mkdir "$_steps/${step:=0}" 2>/dev/null; do
        [[ -d $_steps/$step ]] || fail "cannot write to $_steps"
        ((step++))
    done
    echo "$step" >"$_folder/last-step"
}

# The environment goes in a file, since anyone may read a command line.
# shellcheck disable=SC2016 # The single quotes hold code to write out.
write_command() {
    local entry name odd=() wanted=,${given[export]:-ALL},
    local IFS=,
    for entry in ${given[export]}; do [[ $entry == *=* ]] && environment+=("$entry") wanted+=${entry%%=*},; done
    for entry in "${environment[@]}"; do
        name=${entry%%=*}
        [[ $name == DIBS_* || $name == HOSTNAME || $entry == "${_of_node[0]}" ]] && continue
        [[ $name =~ ^(PMI_(FD|RANK|SIZE|JOBID)|PMIX_NAMESPACE)$ ]] && continue # They are another step's.
        [[ ${wanted^^} == *,ALL,* || $name == SLURM* || $wanted == *,"$name",* ]] || continue
        if [[ $name =~ ^[A-Za-z_][A-Za-z0-9_]*$ && ! $name =~ ^(SHELLOPTS|BASHOPTS|E?UID|PPID)$ ]]; then
            printf 'export %q\n' "$entry"
        else
            odd+=("$entry")
        fi
    done
    printf 'export "$@"\numask %s\nulimit -Ss %s\n' "$(umask)" "$(ulimit -Ss)"
    printf 'cd -- %q && cd -- %q || exit\n' "$PWD" "${given[chdir]:-.}"
    if [[ ${given[container-image]} ]]; then
        echo 'set -- "$DIBS_PYTHON"'
        set -- -- "$@"
        for name in "${!given[@]}"; do [[ $name == container-* ]] && set -- "$name=${given[$name]}" "$@"; done
        set -- python -EP -m dibs.worker.containers.srun_task "$@"
    else
        printf 'set -- %q\n' "$1"
    fi
    # Slurm's srun also looks in the working folder, and exits with 2 for a command that it cannot find.
    echo 'type -P -- "$1" >/dev/null || [[ $1 == /* ]] || set -- "./$1"'
    echo '[[ $1 != */* || -e $1 ]] || { echo "srun: error: there is no program ${1#./}" >&2; exit 2; }'
    printf 'exec '
    ((${#odd[@]})) && printf '%q ' "$(type -P env)" "${odd[@]}"
    printf '"$1"'
    shift
    (($# == 0)) || printf ' %q' "$@"
}

# Sets `file` to the task's file for stream $1 (input, output or error), or to nothing if it has none.
task_file() {
    file=${given[$1]}
    [[ $1 == error && ! $file ]] && file=${given[output]}
    [[ $1 == input && $file == 0 ]] && file= # It names the first task as the only one that gets the input.
    case ${file,,} in '' | all) file= && return ;; none) file=/dev/null && return ;; esac
    file=$(file_name "$file" "$step" "$task" "$slot")
    [[ $file == /* ]] || file=${given[chdir]:-.}/$file
    [[ $file == /* ]] || file=$PWD/$file
    [[ $1 == input ]] || open_file "$file" "$appending"
}

# Copies standard input to the file $1, so that every task can read it. Pipes are copied too, since a
# here-document is one. But a pipe may never end, so the copy of a long or slow one is abandoned, and all
# its data stays on standard input.
gather_input() {
    local waits=0 size=0 before
    [[ -f /dev/stdin ]] && { cat >"$1" || exit; return; }
    while ((size <= 1 << 20 && waits < 20)); do
        read -t 0 || { ((++waits)) && sleep 0.05 && continue; }
        dd bs=65536 count=1 2>/dev/null >>"$1" || fail "cannot write to $_steps"
        before=$size size=$(wc -c <"$1")
        ((size == before)) && return
    done
    if ((size)); then
        exec < <(exec cat "$1" - 2>/dev/null)
        feeder=$!
        echo "srun: warning: its input is a long or slow pipe, so only a first task on the first node gets it" >&2
    fi
    return 1
}

write_tasks() {
    local slot node rank task=0 first=0 hosts='' own gpus stream file files label='' ids gtids on_node input=''
    local world=() spread last=$((ntasks - 1))
    spread=$(tasks_per_node)
    appending=$_append
    [[ ${given[open-mode]} == a* ]] && appending=1
    [[ ${given[open-mode]} == t* ]] && appending=0
    if [[ (-f /dev/stdin || -p /dev/stdin) && ! ${given[input]} ]] && ((ntasks > 1 || chosen[0] > 0)); then
        gather_input "$_steps/$step/input" && input=$_steps/$step/input
    fi
    if ((ntasks > 1)) && [[ ${given[mpi]:-$SLURM_MPI_TYPE} != none ]]; then
        echo "dibs_${SLURM_JOB_ID}_$step" >"$_steps/$step/pmi"
        world=(PMI_FD=19 PMI_SIZE="$ntasks" PMI_JOBID="$SLURM_JOB_ID.$step")
        # Open MPI 5 would make a world of each task, but a PMIx namespace without a rank makes it fail. Seeing
        # that namespace, MPICH 5 has to be told which protocol to use.
        world+=(PMIX_NAMESPACE=none MPIR_CVAR_PMI_VERSION="${MPIR_CVAR_PMI_VERSION:-1}")
    fi
    for node in "${chosen[@]}"; do hosts+=,${_hosts[node]}; done
    for slot in "${!chosen[@]}"; do
        node=${chosen[slot]} ids=()
        IFS=, read -ra own <<<"${places[slot]}"
        for ((rank = 0; rank < counts[slot]; rank++)); do
            [[ ${given[distribution]} == cyclic* ]] && ids+=($((rank * nodes + slot))) || ids+=($((first++)))
        done
        gtids=$(joined "${ids[@]}") on_node=
        ((${#world[@]})) && echo "$node $gtids" >>"$_steps/$step/pmi"
        [[ ${places[slot]} || $node_gpus == 0 ]] && on_node=${#own[@]}
        for rank in "${!ids[@]}"; do
            task=${ids[rank]} files=() gpus=${places[slot]}
            [[ $node_gpus == 0 ]] && gpus=-
            ((task_gpus)) && [[ $binding != none ]] && gpus=$(joined "${own[@]:rank / sharers * task_gpus:task_gpus}")
            for stream in input output error; do task_file "$stream"; files+=("$file"); done
            [[ $on_terminal ]] && ((task)) && files=(/dev/null /dev/null /dev/null)
            [[ ${given[label]} ]] && printf -v label '%*d: ' "${#last}" "$task"
            printf '%q ' "$task" "$gpus" "${files[0]:-$input}" "${files[@]:1}" "$label" \
                SLURM_PROCID="$task" SLURM_LOCALID="$rank" SLURM_NODEID="$slot" SLURMD_NODENAME="${_hosts[node]}" \
                SLURM_{NTASKS,NPROCS,STEP_NUM_TASKS}="$ntasks" SLURM_{NNODES,STEP_NUM_NODES}="$nodes" \
                SLURM_{STEP_ID,STEPID}="$step" SLURM_STEP_NODELIST="${hosts#,}" SLURM_GTIDS="$gtids" \
                SLURM_{,STEP_}TASKS_PER_NODE="$spread" SLURM_LAUNCH_NODE_IPADDR="${_hosts[0]}" \
                ${on_node:+SLURM_GPUS_ON_NODE="$on_node"} "${world[@]}" ${world:+PMI_RANK="$task"} \
                ${given[cpus-per-task]:+SLURM_CPUS_PER_TASK="${given[cpus-per-task]}"}
            echo
        done >"$_steps/$step/tasks.$node"
    done
}

joined() { local IFS=, && echo "$*"; }

tasks_per_node() {
    local larger=$((ntasks % nodes)) each=$((ntasks / nodes)) text
    ((larger)) && text="$((each + 1))(x$larger),"
    text+="$each(x$((nodes - larger)))"
    echo "${text//(x1)/}"
}

forward() {
    local node
    # When the job is ending, every process has already received its own TERM.
    [[ $1 == TERM ]] && sleep 0.1 && [[ -e $_folder/ending ]] && return
    signal_tasks "$1" "$step"
    for node in "${!remote[@]}"; do true >"$_steps/to.$node.$step.$1"; done
}

# Copies what the other nodes' tasks write, until they have all ended.
follow_other_nodes() {
    local node status killed='' out err
    local -a outs errs
    for node in "${!remote[@]}"; do
        true >"$_steps/$step/out.$node" 2>"$_steps/$step/err.$node"
        exec {out}<"$_steps/$step/out.$node" {err}<"$_steps/$step/err.$node"
        outs[node]=$out errs[node]=$err
        true >"$_steps/to.$node.$step.BEGIN"
    done
    while ((${#remote[@]})); do
        sleep 0.1
        refresh "$_steps/$step" || exit
        for node in "${!remote[@]}"; do
            if read -r status 2>/dev/null <"$_steps/$step/status.$node"; then
                ((status > highest)) && highest=$status
                unset "remote[node]"
            fi
            refresh "$_steps/$step/out.$node" && refresh "$_steps/$step/err.$node"
            copy_lines <&"${outs[node]}"
            cat <&"${errs[node]}" >&2
        done
        [[ ! $killed && -e $_steps/$step/failed ]] && killed=1 && forward KILL
    done
}

((_node == 0)) || fail "dibs starts steps only from the job's first node"
step='' highest=0 local_tasks='' feeder='' on_terminal='' remote=()
[[ ${given[pty]} && -t 0 ]] && on_terminal=1
choose_candidates
size_step
read_time
refuse_what_would_differ "$1"
take_resources
[[ $on_terminal ]] && ((chosen[0])) && fail "dibs supports --pty only on the job's first node, ${_hosts[0]}"
number_step
write_command "$@" >"$_steps/$step/command"
write_tasks
[[ ${given[kill-on-bad-exit]:-${SLURM_KILL_BAD_EXIT:-0}} == 0 ]] || true >"$_steps/$step/together"
((ntasks == 1)) || [[ ${given[unbuffered]}$on_terminal ]] || true >"$_steps/$step/lines"
((minutes)) && echo "$minutes" >"$_steps/$step/minutes"
# shellcheck disable=SC2064 # Each trap names its own signal.
for signal in TERM INT HUP USR1 USR2; do trap "forward $signal" "$signal"; done
trap 'forward KILL' QUIT
for node in "${chosen[@]}"; do
    if ((node)); then remote[node]=1; else run_tasks "$step" <&0 & local_tasks=$!; fi
done
follow_other_nodes
if [[ $local_tasks ]]; then
    await "$local_tasks"
    status=$?
    ((status > highest)) && highest=$status
fi
# An MPI program that aborts chooses the step's status.
[[ -s $_steps/$step/failed ]] && read -r highest <"$_steps/$step/failed"
# Open MPI 4, whose daemon is orted, fails with this status and does not mention mpirun.
if ((highest == 1)) && [[ -e $_steps/$step/pmi && ! -e $_steps/$step/failed ]] && type -P orted >/dev/null; then
    echo "srun: hint: if this program uses Open MPI, start it with mpirun" >&2
fi
[[ $feeder ]] && kill "$feeder" 2>/dev/null
rm -f "$_folder/held/$$" "$_steps/$step"/*
exit "$highest"
