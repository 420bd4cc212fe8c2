# Three members for the daemon's records. Any one may be lost.
apiVersion: v1
kind: Service
metadata:
  name: elastic-etcd
spec:
  clusterIP: None
  # None is ready until it has found the others.
  publishNotReadyAddresses: true
  selector: {app: elastic-etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: elastic-etcd
spec:
  serviceName: elastic-etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: elastic-etcd}
  template:
    metadata:
      labels: {app: elastic-etcd}
    spec:
      automountServiceAccountToken: false
      # etcd would take those variables for flags.
      enableServiceLinks: false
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
            matchLabels: {app: elastic-etcd}
      # Not a second constraint, which would turn the first off where machines have no zone.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 50
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {app: elastic-etcd}
      containers:
        - name: etcd
          image: elastic-daemon
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/elastic-etcd/data
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --advertise-client-urls=http://$(POD_NAME).elastic-etcd:2379
            - --initial-advertise-peer-urls=http://$(POD_NAME).elastic-etcd:2380
            - --initial-cluster=elastic-etcd-0=http://elastic-etcd-0.elastic-etcd:2380,elastic-etcd-1=http://elastic-etcd-1.elastic-etcd:2380,elastic-etcd-2=http://elastic-etcd-2.elastic-etcd:2380
            - --pre-vote=true
            - --auto-compaction-retention=1
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: ETCD_UNSUPPORTED_ARCH, value: arm64}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
          readinessProbe:
            httpGet: {path: /health, port: client}
            timeoutSeconds: 5
          # Not /health, which fails without a quorum. A restart would not bring that back.
          livenessProbe:
            tcpSocket: {port: client}
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/elastic-etcd}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: elastic-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: elastic-etcd}
---
# This etcd has no password, so only the daemon may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: elastic-etcd
spec:
  podSelector:
    matchLabels: {app: elastic-etcd}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: elastic-etcd}
        - podSelector:
            matchLabels: {app: elastic-rendezvous}
