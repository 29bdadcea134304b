"""Where jobs run: on this host (`local`), or on a cluster (`slurm`)."""
