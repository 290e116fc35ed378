# From the checkout's root: docker build -f docker/cpu.Dockerfile -t hvdclip:cpu .
FROM debian:bookworm-slim

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3-dev python3-venv g++ make cmake libopenmpi-dev openmpi-bin \
        openssh-client openssh-server procps tini \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && useradd --create-home --uid 1000 --shell /bin/bash hvdclip \
    && install -d -o hvdclip -m 700 /home/hvdclip/.ssh \
    && install -d -o hvdclip /opt/hvdclip /work

COPY --chown=hvdclip . /opt/hvdclip
USER 1000
ARG EXTRAS=s3
RUN EXTRAS="$EXTRAS" PIP_NO_CACHE_DIR=1 /opt/hvdclip/launch/setup.sh --no-nccl
ENV PATH=/opt/hvdclip/.venv/bin:$PATH
WORKDIR /work
ENTRYPOINT ["tini", "--"]
CMD ["hvdclip", "--help"]
