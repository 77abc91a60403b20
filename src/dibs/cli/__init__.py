"""The `dibs` command: thin commands over the client."""
