# Runs Slurm's commands, other than srun, in the worker's Python. For a job that cannot reach that Python or its
# server, this file stands in for the parts of scontrol with which a script asks about its own job.

if [[ $DIBS_JOB_TOKEN$DIBS_TOKEN && "${0##*/} $1 $2" != "scontrol show hostname"* ]] && has_python; then
    exec "$DIBS_PYTHON" -EP -m dibs.integrations.slurm "${0##*/}" "$@"
fi
unreachable="this job cannot reach its worker's Python or its site, as in a container"
[[ ${0##*/} == scontrol ]] || fail "$unreachable"

is_this_job() { [[ $1 == "$SLURM_JOB_ID" || $1 == "$DIBS_JOB_ID" || $1 == "${DIBS_JOB_ID}_$DIBS_TASK_INDEX" ]]; }

while [[ $1 == -* ]]; do
    [[ $1 == -o || $1 == --oneliner ]] && one_line=1
    shift
done
[[ $3 == -* ]] && set -- "$1" "$2" "${@:4}"

case "${1,,} ${2,,}" in
"show hostname" | "show hostnames")
    expand_hosts "${3-$SLURM_JOB_NODELIST}"
    ;;
"show job" | "show jobid" | "show job="* | "show jobid="*)
    id=${3:-$SLURM_JOB_ID}
    [[ $2 == *=* ]] && id=${2#*=}
    is_this_job "$id" || fail "only this job can be shown; use dibs show $id"
    [[ $_command == /* ]] || _command=$SLURM_SUBMIT_DIR/$_command
    [[ $_output == /* ]] || _output=$_workdir/$_output
    [[ $_error == /* ]] || _error=$_workdir/$_error
    printf 'JobId=%s JobName=%s' "$SLURM_JOB_ID" "$SLURM_JOB_NAME"
    for line in "JobState=RUNNING Restarts=${SLURM_RESTART_COUNT:-0}" "NodeList=$SLURM_JOB_NODELIST" \
        "BatchHost=${_hosts[0]}" "NumNodes=${#_hosts[@]} NumCPUs=$((_cpus * ${#_hosts[@]}))" \
        "Command=$_command" "WorkDir=$_workdir" "StdErr=$_error" "StdOut=$_output"; do
        if [[ $one_line ]]; then printf ' %s' "$line"; else printf '\n   %s' "$line"; fi
    done
    echo
    ;;
"requeue "*)
    is_this_job "$2" || fail "only this job can be requeued; use dibs requeue $2"
    hash dibs 2>/dev/null || fail "requeue needs dibs on PATH; or exit with a status that --requeue-on names"
    exec dibs requeue
    ;;
*)
    fail "$unreachable, so it has only show hostnames, show job and requeue, and not: $*"
    ;;
esac
