# pyg-launch-cpu: PyG for hosts without a GPU, laid out like NVIDIA's image.
# scripts/build-cpu-image must work without buildx, so this uses no BuildKit syntax.

# Any image with bash, python and pip. Packages that it already has are kept, without a download.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# A folder of the base, or a URL, that holds every wheel. With it, no index is asked.
ARG WHEELS=
COPY requirements.txt /workspace/
RUN if [ -n "$WHEELS" ]; then set -- --no-index --find-links "$WHEELS"; \
    else set -- --extra-index-url https://download.pytorch.org/whl/cpu; fi \
    && python -m pip install --no-cache-dir "$@" -r /workspace/requirements.txt

COPY gcn.py /workspace/examples/
# Jobs run under the caller's uid, and the build context's modes follow the builder's umask.
RUN chmod -R a+rX /workspace && install -d -m 1777 /workspace/data /workspace/output

# A uid with no passwd entry has neither a home, which Jupyter needs, nor a name, which torch does.
ENV HOME=/tmp USER=pyg
# OpenMP's threads spin while they wait, which makes jobs that share cores several times slower.
ENV OMP_WAIT_POLICY=PASSIVE
# Lets a job's command tell this image from NVIDIA's.
ENV PYG_LAUNCH_CPU_IMAGE=1
WORKDIR /workspace
CMD ["bash"]
