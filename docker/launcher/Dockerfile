# pyg-launch: the launcher alone. Given the engine's socket, it starts jobs beside itself.
#
#   docker build --tag pyg-launch --file docker/launcher/Dockerfile .

# Any image of Debian 13 or later, with pip.
ARG BASE=python:3.13-slim
FROM ${BASE}

# git gives records their commit, and `snapshot` its list of files. The other two build images.
ARG APT_PACKAGES="git docker-cli docker-buildx"
RUN [ -z "$APT_PACKAGES" ] || { apt-get update \
    && apt-get install --yes --no-install-recommends $APT_PACKAGES && rm -r /var/lib/apt/lists/*; }

# A folder of the base, or a URL, that holds every wheel, hatchling's too. With it, no index is asked.
ARG WHEELS=
COPY . /usr/src/pyg-launch
RUN python -m pip install --no-cache-dir ${WHEELS:+--no-index --find-links "$WHEELS"} /usr/src/pyg-launch \
    && install -d -m 1777 /launch/state /launch/data \
    && printf '[safe]\n\tdirectory = *\n' >> /etc/gitconfig

# Jobs mount folders of these two, so they have to be volumes or bind mounts.
ENV LAUNCH_STATE_DIR=/launch/state LAUNCH_DATA_DIR=/launch/data
# The caller's uid may have no home here.
ENV BUILDX_CONFIG=/tmp/buildx
WORKDIR /project
ENTRYPOINT ["launch"]
CMD ["--help"]
