# Asynchronous training on parameter servers, for Kubeflow's Training Operator (v1). It was not run on a real cluster.
# The operator sets TF_CONFIG, from which each pod takes its role. Without `PS`, the job is synchronous.
# Supply an image with Milepost and your config in its working directory, and a ReadWriteMany claim `milepost-runs`.
# The roles do not authenticate each other, so the pods' network must be trusted.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: milepost-digits
spec:
  runPolicy:
    cleanPodPolicy: None # Every role exits with 0 by itself, and the evaluator may do so after the chief.
    backoffLimit: 24 # Restarts of all pods together. It also ends a job whose config is wrong (exit code 2).
  tfReplicaSpecs:
    Chief:
      replicas: 1
      # A role exits with 1 when it loses a peer, and with 143 once SIGTERM has been answered with a save. Both call
      # for a restart. ExitCode would take 1 as final, and Always would restart a role that has finished.
      restartPolicy: OnFailure
      template: &pod
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120 # Time for a step and a save.
          containers:
            - name: tensorflow # The operator requires this name, whatever runs in it.
              image: your-milepost-image:1
              # Kubernetes delays a restart by up to five minutes, and not equally for all pods.
              command: [milepost, train, examples/digits.yaml, --model-dir, /runs/digits, -o, run.join_timeout_secs=600]
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: milepost-runs}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
    PS:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
    Evaluator:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
