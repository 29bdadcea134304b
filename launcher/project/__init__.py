"""A job's project: its code as frozen at submission, each run's view of it, and the results that move back."""
