# An elastic run under Kubeflow's MPI operator. Build the image from docker/cuda.Dockerfile, and
# put run.yaml and the data on a ReadWriteMany claim named hvdclip. Change Worker.replicas at any
# time; the operator keeps discover_hosts.sh up to date.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvdclip
spec:
  slotsPerWorker: 1
  sshAuthMountPath: /home/hvdclip/.ssh
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 6
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          terminationGracePeriodSeconds: 300
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: launcher
              image: hvdclip:cuda
              workingDir: /work
              args:
                - hvdclip
                - launch
                - --num-proc=4
                - --min-np=1
                - --max-np=64
                - --host-discovery-script=/etc/mpi/discover_hosts.sh
                - --network-interface=eth0
                - --ssh-port=2222
                # Each pod generates a host key when it starts.
                - --ssh-option=UserKnownHostsFile=/dev/null
                - --
                - train
                - --config=/work/run.yaml
              volumeMounts:
                - name: work
                  mountPath: /work
          volumes:
            - name: work
              persistentVolumeClaim:
                claimName: hvdclip
    Worker:
      replicas: 4
      template:
        spec:
          terminationGracePeriodSeconds: 300
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: worker
              image: hvdclip:cuda
              args: [/opt/hvdclip/docker/host.sh]
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - name: work
                  mountPath: /work
                - name: shm
                  mountPath: /dev/shm
          volumes:
            - name: work
              persistentVolumeClaim:
                claimName: hvdclip
            - name: shm
              emptyDir:
                medium: Memory
