apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickleaf-server
spec:
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels: { app.kubernetes.io/component: server }
  template:
    metadata:
      labels: { app.kubernetes.io/component: server }
    spec:
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: clickleaf, app.kubernetes.io/component: server }
      containers:
        - name: clickleaf
          args:
            - serve
            - --store=$(STORE)
            - --events=$(EVENTS)
            - --workers=2 # One for each CPU requested below.
            - --host=0.0.0.0
            - --port=8500
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --metrics-host=0.0.0.0
            - --metrics-port=8501
            - --json-logs
          env:
            - name: CLICKLEAF_SCORE_TOKEN
              valueFrom: { secretKeyRef: { name: clickleaf-tokens, key: score } }
            - name: CLICKLEAF_REPORT_TOKEN
              valueFrom: { secretKeyRef: { name: clickleaf-tokens, key: report } }
          ports:
            - { name: grpc, containerPort: 8500 }
            - { name: metrics, containerPort: 8501 }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { memory: 4Gi }
          # gRPC probes speak no TLS. The port opens only once the kernels are compiled and warm.
          startupProbe: { tcpSocket: { port: 8500 }, periodSeconds: 2, failureThreshold: 300 }
          readinessProbe: { tcpSocket: { port: 8500 }, periodSeconds: 5, timeoutSeconds: 3 }
          # Answered by the first process, which itself replaces a worker that hangs.
          livenessProbe: { httpGet: { port: 8501, path: /metrics }, timeoutSeconds: 5, failureThreshold: 9 }
          lifecycle:
            preStop: { sleep: { seconds: 10 } } # So that DNS forgets it before it stops listening.
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 3Gi } }
        - { name: tls, secret: { secretName: clickleaf-tls } }
---
# Headless, so that clients get every pod's address and spread their own connections.
apiVersion: v1
kind: Service
metadata:
  name: clickleaf
spec:
  clusterIP: None
  selector: { app.kubernetes.io/component: server }
  ports:
    - { name: grpc, port: 8500, appProtocol: grpc }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: clickleaf-server
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: clickleaf-server }
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 60 } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: clickleaf-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: server }
