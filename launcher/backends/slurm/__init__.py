"""The back end for a Slurm cluster. It needs neither an engine nor a GPU where it is called.

On the login node, `submit` writes the job's description into a spool folder and hands a script to sbatch. On the
allocation, `batch` runs the job and leaves its records in that folder. `tracking` brings those, and what the
controller still knows, into the history. Scripts in a cluster's queue name this package and `task.py` by their paths.
"""
