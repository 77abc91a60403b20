# Runs through a tunnel into a batch job, for an srun or salloc that is outside it. It waits until the job's
# script has started, takes that script's variables, and runs the shell code that is on its standard input.

PATH=/usr/bin:/bin:$PATH
if [[ $DIBS_SBATCH != *variables.sh* ]]; then
    echo "it is not a batch job, or an older dibs submitted it; dibs exec runs a command in any job" >&2
    exit 1
fi

attempt=attempt.$DIBS_KEEPER.$DIBS_JOB_ID.$DIBS_TASK_INDEX.$DIBS_ATTEMPT
while true; do
    for folder in {"${TMPDIR:-/tmp}",/tmp,/var/tmp,/dev/shm,"$PWD"}/dibs-sbatch.*; do
        [[ -O $folder && ! -L $folder && -e $folder/$attempt && -e $folder/started ]] && break 2
    done
    ((SECONDS < 300)) || { echo "its script's temporary folder is missing" >&2 && exit 1; }
    sleep 0.05
done

set -- "$(cat)"
# shellcheck disable=SC1091 # The launcher writes it.
. "$folder/variables.sh" 2>/dev/null
eval "$1"
