# One launcher and three hosts. Put run.yaml and the data in ./work (writable by user 1000), then:
#
#   docker compose -f docker/compose.yaml up --build
#   docker compose -f docker/compose.yaml up --detach --no-recreate --scale host=5
name: hvdclip

x-common: &common
  image: hvdclip:cpu
  build:
    context: ..
    dockerfile: docker/cpu.Dockerfile
  stop_grace_period: 2m
  environment:
    HVDCLIP_CACHE: /work/.cache/hvdclip
  volumes:
    - ${WORK:-../work}:/work
    - ssh:/home/hvdclip/.ssh

services:
  keys:
    <<: *common
    working_dir: /home/hvdclip/.ssh
    command:
      - sh
      - -c
      - "[ -e id_ed25519 ] || ssh-keygen -q -t ed25519 -N '' -f id_ed25519; cp id_ed25519.pub authorized_keys"

  host:
    <<: *common
    command: [/opt/hvdclip/docker/host.sh]
    restart: on-failure
    deploy:
      replicas: 3
    depends_on:
      keys:
        condition: service_completed_successfully

  launcher:
    <<: *common
    command:
      - hvdclip
      - launch
      - --num-proc=3
      - --max-np=16
      - --host-discovery-script=getent ahostsv4 host | cut -d' ' -f1 | sort -u
      - --network-interface=eth0
      - --ssh-port=2222
      # Each container generates a host key when it starts.
      - --ssh-option=UserKnownHostsFile=/dev/null
      - --
      - train
      - --config=run.yaml
    depends_on: [host]

volumes:
  ssh:
