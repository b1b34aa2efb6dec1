apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]

# Any COUNTERPOINT_* setting. A change triggers a rolling update.
configMapGenerator:
  - name: counterpoint
    literals:
      - COUNTERPOINT_EXPERT=openai-community/gpt2-large
      - COUNTERPOINT_AMATEUR=openai-community/gpt2
      - COUNTERPOINT_LOG_FORMAT=json
      - COUNTERPOINT_DRAIN_TIMEOUT=60

images:
  - name: counterpoint
    newName: counterpoint # the repository that you pushed the image to
    newTag: 0.1.0-cpu
