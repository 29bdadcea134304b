"""The image that a job runs in: pulled, built from its Dockerfile, and with its `pip` packages on top."""
