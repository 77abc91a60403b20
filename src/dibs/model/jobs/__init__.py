"""What a job is: its specification, its program, its ids and its placeholders."""
