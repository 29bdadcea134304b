"""The back end for this host's container engine.

Commands call `backend`, which starts one process for each job or sweep. The package `supervisor` is that process.
"""
