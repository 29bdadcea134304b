"""The programs that Slurm jobs run. Scripts in a cluster's queue name these paths, so they never move."""
