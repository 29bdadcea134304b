"""Where jobs run: on this host (`local`, which records and options call `docker`), or on a cluster (`slurm`)."""
