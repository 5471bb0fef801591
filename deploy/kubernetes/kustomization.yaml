apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, web.yaml, ingest.yaml, worker.yaml]
images:
  # Where you have pushed the image of the Dockerfile.
  - {name: pooldeck, newName: registry.example.com/pooldeck, newTag: 0.2.0}
