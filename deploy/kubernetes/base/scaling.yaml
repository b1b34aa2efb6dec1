# The metrics reach Kubernetes through prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: counterpoint
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: counterpoint }
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: { name: counterpoint_num_requests_waiting }
        target: { type: AverageValue, averageValue: "4" }
    # Prevents scaling down while the queues are empty but the pods are still busy.
    - type: Pods
      pods:
        metric: { name: counterpoint_num_requests_running }
        target: { type: AverageValue, averageValue: "48" }
  behavior:
    scaleDown: { stabilizationWindowSeconds: 600 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: counterpoint
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: counterpoint }
