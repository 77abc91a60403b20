"""The flags of the commands that start a server or a worker."""

from typing import Any

import click

from dibs.cli.common import given, resource_option, together
from dibs.model.errors import error_context

worker_options = together(
    click.option(
        "--cpu", metavar="N", help="The number of CPUs that the worker offers.  [default: detected]"
    ),
    click.option(
        "--mem", metavar="SIZE", help="The memory that the worker offers, such as 60GiB.  [default: detected]"
    ),
    click.option(
        "--disk", metavar="SIZE", help="The disk space that the worker offers.  [default: what is free]"
    ),
    click.option(
        "--gpu-ids",
        metavar="ID,ID",
        help="The ids of the GPUs that the worker offers, such as 0,1.  [default: detected]",
    ),
    click.option(
        "--gpu-mem", metavar="SIZE", help="The memory of each of the worker's GPUs.  [default: detected]"
    ),
    resource_option("A named resource that the worker offers, such as licence=2."),
    click.option(
        "--swap",
        metavar="SIZE",
        help="The swap that the worker offers to jobs with --mem-peak.  [default: detected]",
    ),
    click.option(
        "--prepare-slots", metavar="N", help="How many tasks may prepare on the worker at once.  [default: 4]"
    ),
    click.option(
        "--accept",
        metavar="KIND,KIND",
        help="Run only jobs that were submitted with one of these --kind values.  [default: every job]",
    ),
    click.option(
        "--cache-size",
        metavar="SIZE",
        help="The most disk space that the worker uses to cache input files.  [default: 20GiB]",
    ),
    click.option(
        "--container-engine",
        metavar="NAME",
        help="The engine for jobs with --image: podman or docker.  [default: the first that answers]",
    ),
    click.option(
        "--label",
        metavar="K=V",
        multiple=True,
        help="Give the worker a label for --require and --prefer to match, such as rack=b. Repeatable.",
    ),
    click.option(
        "--shared",
        is_flag=True,
        help="Also run other users' jobs, under this account in a bubblewrap sandbox.",
    ),
    click.option(
        "--no-isolation",
        is_flag=True,
        help="With --shared, run jobs without the sandbox. Any user can then act as this worker.",
    ),
    click.option(
        "--enforce",
        is_flag=True,
        help="Hold each job to its grant: pin it to its CPUs, keep it off other GPUs, and limit it with a "
        "cgroup where systemd delegates one.",
    ),
    click.option(
        "--pause-gpus",
        is_flag=True,
        help="Also pause jobs that have GPUs, by moving their GPU memory to RAM. This needs NVIDIA's "
        "driver 570 or later, and has met only a stand-in for it.",
    ),
    click.option(
        "--address",
        metavar="HOST",
        help="The address at which other workers reach this one.  [default: detected]",
    ),
)
server_options = together(
    worker_options,
    click.option("--name", metavar="SITE", help="The name of the site.  [default: the machine's name]"),
    click.option(
        "--no-worker",
        is_flag=True,
        help="Start no built-in worker: keep the queue here, but run jobs only on other machines.",
    ),
    click.option(
        "--listen",
        metavar="HOST:PORT",
        help="Also serve on this TCP address, with TLS, such as 0.0.0.0:7420. Port 0 picks a free port.",
    ),
    click.option(
        "--remote-execution",
        metavar="HOST:PORT",
        help="Serve Bazel's Remote Execution API on this TCP address, with TLS, such as 0.0.0.0:7430. "
        "This needs the bazel extra.",
    ),
    click.option(
        "--advertise",
        metavar="HOST",
        help="The host name by which other machines reach this server.  [default: the host of --listen]",
    ),
    click.option(
        "--fleet",
        is_flag=True,
        help="Let other machines join as workers. This needs --listen, and runs nats-server.",
    ),
    click.option(
        "--local-users",
        is_flag=True,
        help="Let everyone with an account on this machine use the site under that name, with no token.",
    ),
    click.option(
        "--store",
        metavar="URL",
        help="Keep the database in PostgreSQL, at this postgresql:// URL, so that other servers can "
        "stand by.  [default: SQLite in DIBS_HOME]",
    ),
    click.option(
        "--worker-timeout",
        metavar="D",
        help="Count a worker as lost once it has been silent for this long.  [default: 60s]",
    ),
    click.option(
        "--client-timeout",
        metavar="D",
        help="Cancel the jobs of a client such as `dibs run` once it has been silent for this long.  "
        "[default: 60s]",
    ),
    click.option(
        "--placement",
        metavar="NAME",
        help="How to choose among the workers that have free capacity: auto, spread, pack, least-recent or "
        "most-recent. auto strands the least GPU capacity, and otherwise spreads.  [default: auto]",
    ),
    click.option(
        "--site-resource",
        metavar="NAME=N",
        multiple=True,
        help="Declare a resource that all workers share, such as licence=2 or scratch=10T. Repeatable.",
    ),
    click.option(
        "--file-store",
        metavar="DIR|URL",
        help="Keep jobs' input and output files in this folder, or in s3://BUCKET/PREFIX.  [default: "
        "in DIBS_HOME]",
    ),
    click.option(
        "--file-store-size", metavar="SIZE", help="The most that the file store may hold.  [default: 100GiB]"
    ),
    click.option(
        "--max-log-size",
        metavar="SIZE",
        help="Keep only the start and the end of an attempt's stdout or stderr that is larger than this.  "
        "[default: no limit]",
    ),
    click.option(
        "--keep-logs",
        metavar="D",
        help="Delete an attempt's logs this long after it has ended, such as 30d.  [default: never]",
    ),
    click.option(
        "--keep-jobs",
        metavar="D",
        help="Prune a job this long after it has ended, such as 90d.  [default: never]",
    ),
    click.option(
        "--share-cache", is_flag=True, help="Let a job with --cache reuse the results of other users' jobs."
    ),
    click.option(
        "--selector",
        metavar="NAME",
        help="Use this installed selector plugin, which filters and scores the workers for each task.",
    ),
    click.option(
        "--policy",
        metavar="NAME",
        help="The scheduling policy: default (fair share, with backfill), easy (oldest first, with "
        "backfill) or fifo (oldest first).  [default: default]",
    ),
    click.option(
        "--earmarks",
        metavar="N",
        help="How many blocked jobs may have capacity set aside for them, so that smaller jobs cannot "
        "delay them.  [default: 8; 1 for easy and fifo]",
    ),
    click.option(
        "--max-queued", metavar="N", help="The most tasks that may wait in the queue.  [default: 10000000]"
    ),
    click.option(
        "--default-time",
        metavar="D",
        help="The time limit of a job that has no --time, such as 12h.  [default: none]",
    ),
    click.option(
        "--require-time",
        is_flag=True,
        help="Refuse a job that has no time limit, unless it is a service or runs in a lease or booking.",
    ),
    click.option(
        "--default-mem",
        metavar="SIZE",
        help="The memory of a job that has no --mem, such as 2GiB.  [default: none]",
    ),
    click.option(
        "--max-lease-age",
        metavar="D",
        help="The longest that a lease can last, however often it is renewed.  [default: 12h]",
    ),
    click.option(
        "--max-time",
        metavar="D",
        help="The longest that a job or lease may last. Jobs with no --time get this.  [default: none]",
    ),
    click.option(
        "--max-grace", metavar="D", help="The longest --grace that a job may have.  [default: none]"
    ),
    click.option(
        "--max-booking-length", metavar="D", help="The longest that a booking may last.  [default: none]"
    ),
    click.option(
        "--max-booking-ahead", metavar="D", help="How far ahead a booking may start.  [default: none]"
    ),
    click.option(
        "--reclaim-within",
        metavar="D",
        help="Jobs with a --time up to this may use capacity that is guaranteed to a group.  [default: 1h]",
    ),
    click.option(
        "--release-unused-after",
        metavar="D",
        help="Release an open booking that has had no jobs for this long.  [default: never]",
    ),
    click.option(
        "--idle-gpu-after",
        metavar="D",
        help="Warn a job or lease whose GPUs have been idle for this long, and end it if other work "
        "waits for them.  [default: never]",
    ),
    click.option(
        "--webhook-hosts",
        metavar="HOST,HOST",
        help="The hosts that jobs' webhooks may call.  [default: none]",
    ),
    click.option(
        "--otlp-endpoint",
        metavar="URL",
        help="Send traces to the OpenTelemetry collector at this URL, such as http://HOST:4318.",
    ),
)
yes_option = click.option(
    "--yes", is_flag=True, help="Do not ask on a terminal before a start that loses GPUs or the fleet."
)
foreground_option = click.option(
    "--foreground", is_flag=True, help="Stay in the foreground, and log to standard error."
)


def are_reused_by_default(flags: dict[str, Any]) -> bool:
    """Whether a `dibs server start` with no flags reuses these flags of the last start."""
    return not flags.keys().isdisjoint(("listen", "remote_execution", "local_users", "store"))


def with_tables(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that were given, with each repeated NAME=VALUE flag turned into a dict."""
    from dibs.client.options import pairs

    flags = given(flags)
    for name in [name for name, value in flags.items() if isinstance(value, tuple)]:
        with error_context(name):
            flags[name] = pairs(flags[name])
    return flags
