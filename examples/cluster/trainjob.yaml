# Synchronous training on two pods of four GPUs, for Kubeflow Trainer (v2). It was not run on a real cluster.
# The controller sets only torchrun's PET_* variables, so the command must be torchrun: it starts one rank for each GPU.
# Supply an image with Milepost and your config in its working directory, and a ReadWriteMany claim `milepost-runs`.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: milepost
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 12 # When one pod fails, all start again, and the run resumes.
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 120 # Time for a step and a save.
                  containers:
                    - name: node # The controller requires this name.
                      image: your-milepost-image:1
                      env:
                        # Otherwise torchrun kills the ranks 30 s after SIGTERM, perhaps in the middle of their save.
                        - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "110"}
                      volumeMounts:
                        - {name: runs, mountPath: /runs}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: runs
                      persistentVolumeClaim: {claimName: milepost-runs}
                    - name: shm # NCCL and loader workers need more than the default of 64 MB.
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: milepost-digits
spec:
  runtimeRef: {name: milepost, kind: TrainingRuntime}
  trainer:
    numNodes: 2
    numProcPerNode: 4
    command: [torchrun, -m, milepost, train, examples/digits.yaml, --model-dir, /runs/digits]
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 4
