# Three replicas on a Redis of your own. In a copy, fill in the Secret, the image and the upstream's URL.
# MCP is then at http://mcp-task-proxy/lab/mcp. docs/reference/deployment.md has the rest.
apiVersion: v1
kind: Secret
metadata:
  name: mcp-task-proxy
stringData:
  # What clients must send as a bearer token. The proxy refuses to start while this is empty.
  MCP_TASK_PROXY_AUTH_TOKENS: ""
  # What the proxy sends to the upstream, as in "Bearer TOKEN". Empty if it wants nothing.
  MCP_TASK_PROXY_UPSTREAMS__LAB__HEADERS__AUTHORIZATION: ""
  MCP_TASK_PROXY_STORE_URL: redis://redis:6379/0
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mcp-task-proxy
spec:
  replicas: 3
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app: mcp-task-proxy
  template:
    metadata:
      labels:
        app: mcp-task-proxy
    spec:
      # The preStop pause, then drain_seconds, then 15 s for last answers and writes.
      terminationGracePeriodSeconds: 55
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: proxy
          image: mcp-task-proxy:0.3.0
          ports:
            - name: http
              containerPort: 8080
          envFrom:
            - secretRef:
                name: mcp-task-proxy
          env:
            - name: MCP_TASK_PROXY_UPSTREAMS__LAB__URL
              value: http://lab:8000/mcp
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # Add the name of your ingress, or set MCP_TASK_PROXY_PUBLIC_URL.
            - name: MCP_TASK_PROXY_ALLOWED_HOSTS
              value: mcp-task-proxy,mcp-task-proxy.$(NAMESPACE),*.svc,*.svc.cluster.local
            # Longer than the slowest tool that makes no task: such a call cannot move to another pod.
            - name: MCP_TASK_PROXY_DRAIN_SECONDS
              value: "30"
            - name: MCP_TASK_PROXY_LOG_FORMAT
              value: json
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # After SIGTERM the proxy turns new tool calls away. Let the Service stop sending them first.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
---
apiVersion: v1
kind: Service
metadata:
  name: mcp-task-proxy
spec:
  selector:
    app: mcp-task-proxy
  ports:
    - name: http
      port: 80
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mcp-task-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: mcp-task-proxy
