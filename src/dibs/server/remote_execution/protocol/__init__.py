"""The messages and methods of version 2 of the Remote Execution API."""
