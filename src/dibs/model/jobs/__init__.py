"""Describes a job: its options, its spec, its program, its ids and its placeholders."""
