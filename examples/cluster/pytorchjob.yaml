# Synchronous training on three pods, for Kubeflow's Training Operator (v1). It was not run on a real cluster.
# The operator sets WORLD_SIZE, RANK, MASTER_ADDR and MASTER_PORT, so each pod is one rank and needs no launcher.
# With `nprocPerNode`, WORLD_SIZE counts the ranks of all pods, and the command must begin `torchrun -m milepost`.
# Supply an image with Milepost and your config in its working directory, and a ReadWriteMany claim `milepost-runs`.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: milepost-digits
spec:
  runPolicy:
    backoffLimit: 12 # Restarts of all pods together. It also ends a job whose config is wrong (exit code 2).
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # When one rank is lost, the others exit with 1, and all must start again. ExitCode would take 1 as final.
      restartPolicy: OnFailure
      template: &pod
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120 # After SIGTERM, the ranks finish a step, save, and exit with 143.
          containers:
            - name: pytorch # The operator requires this name.
              image: your-milepost-image:1
              # Kubernetes delays a restart by up to five minutes, and not equally for all pods.
              command: [milepost, train, examples/digits.yaml, --model-dir, /runs/digits, -o, run.join_timeout_secs=600]
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - {name: runs, mountPath: /runs}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: milepost-runs}
            - name: shm # NCCL and loader workers need more than the default of 64 MB.
              emptyDir: {medium: Memory}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
