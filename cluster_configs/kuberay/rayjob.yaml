# Baton on 2 x 8 H100s, for KubeRay 1.7. Fill in each CHANGE_ME, and make the Secret first; see docs/how-to/launch.md.
# This file is checked against KubeRay's and Kubernetes' schemas, but has never been launched.
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton
data:
  baton.yaml: |
    model: Qwen/Qwen3-32B
    hostname: 0.0.0.0 # the pod does not start without its BATON_API_KEY
    device: cuda
    accelerator_type: H100
    drain_grace_seconds: 30 # the waits of the RayJob must outlast it
    context_servers:
      num_instances: 4
      tensor_parallel_size: 2
      resources: {context: 1}
      max_batch_size: 16
    generation_servers:
      num_instances: 2
      tensor_parallel_size: 4
      resources: {generation: 1}
      max_batch_size: 256
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  type: ClusterIP
  selector: {app: baton-head}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: baton
spec:
  entrypoint: baton serve --config /etc/baton/baton.yaml
  # The other modes submit once the head is ready, and it is not ready until Baton serves.
  submissionMode: SidecarMode
  backoffLimit: 1000 # each failure of Baton or the head gets a new cluster
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true # the job starts before the GPU pods have joined, and Baton waits for an autoscaler
    autoscalerOptions: {version: v2}
    headGroupSpec:
      serviceType: ClusterIP
      template:
        metadata:
          labels: {app: baton-head}
        spec:
          terminationGracePeriodSeconds: 75
          containers:
            - name: ray-head # the job's driver, which is Baton's orchestrator, runs here
              image: &image CHANGE_ME/baton:0.1.0 # built from the Dockerfile
              env:
                - name: BATON_API_KEY
                  valueFrom:
                    secretKeyRef: {name: baton, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: baton, key: hf-token, optional: true}
                # Deleting a RayJob stops its job before any preStop runs, and Ray would kill the drain after 3 s.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "60"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: http, containerPort: 8000}
                - {name: grpc, containerPort: 50051}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              startupProbe: # an hour for nodes, the image and the weights
                httpGet: {path: /live, port: http}
                periodSeconds: 5
                failureThreshold: 720
              readinessProbe:
                httpGet: {path: /health, port: http}
                periodSeconds: 2
                timeoutSeconds: 2
                failureThreshold: 2
              livenessProbe:
                httpGet: {path: /live, port: http}
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 6
              lifecycle:
                preStop: # the pause lets the Service drop the pod before it refuses anything
                  exec:
                    command: [sh, -c, sleep 5; baton drain --all]
              volumeMounts:
                - {name: config, mountPath: /etc/baton, readOnly: true}
          volumes:
            - name: config
              configMap: {name: baton}
    workerGroupSpecs:
      - groupName: context
        replicas: 1
        minReplicas: 1
        maxReplicas: 1 # raise it to let `baton scale` add nodes
        resources: {context: "8", "accelerator_type:H100": "1"}
        template: &gpu_pod
          spec:
            terminationGracePeriodSeconds: 75
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3 # the GPU Operator's label; clouds have their own
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env:
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: baton, key: hf-token, optional: true}
                resources:
                  limits:
                    cpu: "64"
                    memory: 512Gi
                    nvidia.com/gpu: "8"
                    rdma/CHANGE_ME: "1" # as your RDMA device plugin names it; without it KV crosses nodes over TCP
                securityContext:
                  capabilities:
                    add: [IPC_LOCK] # RDMA pins memory
                lifecycle:
                  preStop: # a cluster's pods are deleted together, and these must outlast the head's drain
                    exec:
                      command: [sleep, "45"]
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: cache, mountPath: /root/.cache}
            volumes:
              - name: shared-memory # for NCCL between a node's ranks, and Ray's object store
                emptyDir: {medium: Memory}
              - name: cache # a volume that outlives the pod saves downloading the weights again
                emptyDir: {}
      - groupName: generation
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        resources: {generation: "8", "accelerator_type:H100": "1"}
        template: *gpu_pod
