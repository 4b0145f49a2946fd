# Eight nodes of eight GPUs. Set the image and the claim, then: kubectl apply -f launch/kubernetes.yaml
# Build the image with `pip install` and `sharded-sf init /workspace`. The claim must be ReadWriteMany.
# To check the job first, set MODULE to sharded_sf.check and backoffLimit to 0, and keep only --output_dir.
apiVersion: v1
kind: Service
metadata:
  name: pretrain
spec:
  clusterIP: None # gives each pod a name, such as pretrain-0.pretrain
  publishNotReadyAddresses: true
  selector:
    job-name: pretrain
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pretrain
spec:
  completionMode: Indexed
  completions: 8 # the same as parallelism and NODES
  parallelism: 8
  backoffLimit: 32 # one fault fails every pod, so this allows four faults
  podFailurePolicy:
    rules: # an eviction, and the save and exit that it causes on the other nodes, is not a fault
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore
        onExitCodes:
          operator: In
          values: [138, 143]
  template:
    spec:
      subdomain: pretrain
      restartPolicy: Never
      terminationGracePeriodSeconds: 900
      containers:
        - name: trainer
          image: YOUR_IMAGE
          workingDir: /workspace
          command: [launch/node.sh]
          args:
            - configs/accelerate/multinode-hsdp.yaml
            - --config=configs/train/llama-1b.yaml
            - --data.path=/shared/data/fineweb-100bt
            - --output_dir=/shared/runs/llama-1b
          env:
            - name: MODULE
              value: sharded_sf.pretrain
            - name: NODES
              value: "8"
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: MAIN_ADDRESS
              value: pretrain-0.pretrain
            - name: MAX_RESTARTS # the Job restarts whole pods, so that all count their attempts alike
              value: "0"
            - name: LOCAL_CACHE
              value: /cache
          resources:
            limits:
              nvidia.com/gpu: 8
              rdma/ib: 1 # your cluster's name for its RDMA device; without one, NCCL falls back to TCP
          securityContext:
            capabilities:
              add: [IPC_LOCK] # RDMA pins memory
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: YOUR_CLAIM
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir:
            medium: Memory
