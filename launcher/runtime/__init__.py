"""What the launcher needs of a container engine. Only `runtime.docker` knows the Docker SDK."""
