# Two replicas, of which one leads. Launchers are given both names, and find it themselves.
apiVersion: v1
kind: Service
metadata:
  name: elastic-rendezvous
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: elastic-rendezvous}
  ports:
    - {name: grpc, port: 29400}
    - {name: http, port: 29480}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: elastic-rendezvous
spec:
  serviceName: elastic-rendezvous
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: elastic-rendezvous}
  template:
    metadata:
      labels: {app: elastic-rendezvous}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        fsGroup: 10000
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: elastic-rendezvous}
      # Not a second constraint, which would turn the first off where machines have no zone.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 50
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {app: elastic-rendezvous}
      containers:
        - name: daemon
          image: elastic-daemon
          command: [elastic-rendezvous, serve]
          args:
            - --listen=0.0.0.0:29400
            - --http=0.0.0.0:29480
            - --etcd=elastic-etcd-0.elastic-etcd,elastic-etcd-1.elastic-etcd,elastic-etcd-2.elastic-etcd
            - --token-file=/etc/elastic/token
          ports:
            - {name: grpc, containerPort: 29400}
            - {name: http, containerPort: 29480}
          # A standby passes too, or an update would wait for it for ever.
          readinessProbe:
            grpc: {port: 29400}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/elastic, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: elastic-token}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: elastic-rendezvous
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: elastic-rendezvous}
