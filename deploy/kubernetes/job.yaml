apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llama-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
# Each pod is one node. It trains on two to four of them, as many as the cluster can place.
apiVersion: batch/v1
kind: Job
metadata:
  name: llama
spec:
  # With no completions, no pod is replaced once one has succeeded.
  parallelism: 4
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # Drained, or told to stop.
      - action: Ignore
        onExitCodes: {containerName: node, operator: In, values: [143]}
      # The script has spent its restarts, or the command is wrong. A new pod would do the same.
      - action: FailJob
        onExitCodes: {containerName: node, operator: In, values: [1, 2]}
  template:
    metadata:
      labels: {app: llama}
    spec:
      restartPolicy: Never
      # A little more than --shutdown-timeout.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        fsGroup: 10000
        seccompProfile: {type: RuntimeDefault}
      # So that a lost machine takes few pods with it, and all hold equally many snapshots.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: llama}
      # Not a second constraint, which would turn the first off where machines have no zone.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 50
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {app: llama}
      containers:
        - name: node
          image: elastic-job
          command: [elastic-run]
          args:
            - --nnodes=2:4
            - --nproc-per-node=auto
            - --rdzv-endpoint=$(DAEMONS)
            - --rdzv-id=$(JOB_NAME)
            - --token-file=/etc/elastic/token
            - --checkpoint-dir=/checkpoints/$(JOB_NAME)
            - --shutdown-timeout=110
            - examples/llama.py
          env:
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['job-name']"}
            # Snapshots are copied to another machine, and to another zone.
            - name: ELASTIC_MACHINE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # Kubernetes 1.35 and later copy this label from the node. Without it, this is empty.
            - name: ELASTIC_ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            - name: DAEMONS
              value: elastic-rendezvous-0.elastic-rendezvous,elastic-rendezvous-1.elastic-rendezvous
          # Ready once the daemon lists this pod. From then on, the daemon watches it.
          startupProbe:
            exec:
              command:
                - sh
                - -c
                - >-
                  elastic-rendezvous status "$JOB_NAME" --endpoint "$DAEMONS"
                  --token-file /etc/elastic/token | grep -Eq "^ +$(hostname)-[0-9]+ "
            periodSeconds: 10
            timeoutSeconds: 20
            # Longer than the launcher waits for the daemon, so that it gets to say why.
            failureThreshold: 90
          resources:
            # For GPUs, add their resource here, such as nvidia.com/gpu: 8.
            limits: {cpu: "1", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: token, mountPath: /etc/elastic, readOnly: true}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: token
          secret: {secretName: elastic-token}
        - name: checkpoints
          persistentVolumeClaim: {claimName: llama-checkpoints}
        # For NCCL and data loaders. Snapshots do not use it.
        - name: shm
          emptyDir: {medium: Memory}
