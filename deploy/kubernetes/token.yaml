# Makes the Secret elastic-token, with a random token, unless it exists. The other pods wait for it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: elastic-token
---
# It can neither read nor change a Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: elastic-token
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: elastic-token
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: elastic-token}
subjects:
  - {kind: ServiceAccount, name: elastic-token}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic-token
spec:
  # A Job cannot be changed, so it makes way for the next `kubectl apply`.
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: elastic-token
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        fsGroup: 10000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: token
          image: elastic-daemon
          command: [python, -c]
          args:
            - |
              import http.client, json, os, pathlib, secrets, ssl, sys

              account = pathlib.Path("/var/run/secrets/kubernetes.io/serviceaccount")
              namespace = (account / "namespace").read_text()
              headers = {
                  "Authorization": "Bearer " + (account / "token").read_text(),
                  "Content-Type": "application/json",
              }
              secret = {
                  "apiVersion": "v1",
                  "kind": "Secret",
                  "metadata": {"name": "elastic-token"},
                  "stringData": {"token": secrets.token_hex(32)},
              }
              api = http.client.HTTPSConnection(
                  os.environ["KUBERNETES_SERVICE_HOST"],
                  int(os.environ["KUBERNETES_SERVICE_PORT"]),
                  timeout=30,
                  context=ssl.create_default_context(cafile=account / "ca.crt"),
              )
              path = f"/api/v1/namespaces/{namespace}/secrets"
              try:
                  api.request("POST", path, json.dumps(secret), headers)
                  reply = api.getresponse()
                  # A conflict means that it exists. Running jobs need that token, so it stays.
                  if reply.status not in (http.client.CREATED, http.client.CONFLICT):
                      raise OSError(f"{reply.status} {reply.reason}")
              except OSError as error:
                  sys.exit(
                      f"cannot create the Secret elastic-token: {error}. Create it yourself:\n"
                      f"openssl rand -hex 32 | kubectl create secret generic elastic-token "
                      f"--namespace {namespace} --from-file=token=/dev/stdin"
                  )
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
