"""The back end for this host's container engine.

`backend` is what commands call. It starts one supervisor process for each job or sweep: `main` is that process's
entry point, and `supervisor` its centre. docs/architecture.md describes the processes and threads.
"""
