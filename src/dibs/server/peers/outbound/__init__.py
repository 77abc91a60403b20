"""Books capacity and runs jobs at other sites."""
