# One daemon on each node. Build the image from any Python 3.11 base with `pip install .`.
# A job's pod mounts the same two host paths: see docs/guides/shared-machines.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hostcall
spec:
  selector:
    matchLabels: {app: hostcall}
  template:
    metadata:
      labels: {app: hostcall}
    spec:
      initContainers:
        - name: directories
          image: hostcall
          command: [chown, "9470:9470", /run/hostcall, /var/lib/hostcall]
          securityContext: {runAsUser: 0}
          volumeMounts: &mounts
            - {name: sockets, mountPath: /run/hostcall}
            - {name: store, mountPath: /var/lib/hostcall}
      containers:
        - name: hostcall
          image: hostcall
          command: [hostcall, serve, --system]
          env:
            - {name: HOSTCALL_SERVE_METRICS_ADDRESS, value: "0.0.0.0:9470"}
          ports:
            - {name: metrics, containerPort: 9470}
          resources:
            requests: {memory: 256Mi}
            limits: {memory: 16Gi}  # for the heap ledgers of eight jobs at job_live_blocks
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 10
          securityContext:
            runAsUser: 9470
            runAsGroup: 9470
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: *mounts
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      volumes:
        - name: sockets
          hostPath: {path: /run/hostcall, type: DirectoryOrCreate}
        - name: store
          hostPath: {path: /var/lib/hostcall, type: DirectoryOrCreate}
