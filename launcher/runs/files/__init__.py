"""A job's files, from the freezing of its code to the return of its results. Both back ends use this."""
