# An elastic run under Kubeflow's MPI operator, as docs/kubernetes.md describes. Build the image
# from docker/cuda.Dockerfile, and put run.yaml and the data on a ReadWriteMany claim named hvdclip.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvdclip
spec:
  slotsPerWorker: 1
  sshAuthMountPath: /home/hvdclip/.ssh
  # Otherwise the launcher's time to find hosts runs while they are still being scheduled.
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 6
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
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
              # Workers inherit these, in place of their own pod's variables of the same names.
              env:
                # Without a shared cache, each pod would index all the data.
                - name: HVDCLIP_CACHE
                  value: /work/.cache/hvdclip
              resources:
                requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 1Gi}
                limits: {cpu: "2", memory: 4Gi}
              volumeMounts:
                - name: work
                  mountPath: /work
          volumes:
            - name: work
              persistentVolumeClaim:
                claimName: hvdclip
    Worker:
      replicas: 4
      # The default is Never, and the operator does not replace a pod that has failed.
      restartPolicy: OnFailure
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
              # One evicted worker marks the MPIJob as failed, and a node evicts first the pods that
              # use more than they request. A limit on ephemeral storage would itself evict.
              resources:
                requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 4Gi}
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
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
