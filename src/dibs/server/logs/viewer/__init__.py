"""Serves a log to the web pages: a page at a time as a terminal would show it, and searched."""
