"""The flags that a server or worker starts with, and the steps of starting one."""
