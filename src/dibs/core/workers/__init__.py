"""The workers as the scheduler knows them: their capacity, membership and reports."""
