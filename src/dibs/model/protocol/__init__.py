"""The messages that the server exchanges with workers and with other sites."""
