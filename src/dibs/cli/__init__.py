"""The `dibs` command. Each subcommand is a thin layer over the client."""
