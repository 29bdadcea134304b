"""The files that are copied into a job's container. They use only the standard library of Python 3.8.

They find each other in a package called `pyg_launch_guard`, which `sitecustomize` loads once the job imports torch.
"""
