# What a server needs to run a pool's jobs in the namespace pooldeck-tasks.
# Whoever may create a job can read that namespace's Secrets through it, so the server's own stand in another.
apiVersion: v1
kind: Namespace
metadata:
  name: pooldeck
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: Namespace
metadata:
  name: pooldeck-tasks
  # No privileged pods, and so no way to the nodes. A pool with host volumes needs "privileged" here.
  labels: {pod-security.kubernetes.io/enforce: baseline}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: pooldeck, namespace: pooldeck}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: pooldeck-jobs, namespace: pooldeck-tasks}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, patch, delete]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pooldeck-jobs, namespace: pooldeck-tasks}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pooldeck-jobs}
subjects: [{kind: ServiceAccount, name: pooldeck, namespace: pooldeck}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pooldeck-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pooldeck-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pooldeck-nodes}
subjects: [{kind: ServiceAccount, name: pooldeck, namespace: pooldeck}]
---
# The rest is optional. An autoscaler keeps its events about nodes in default, and about their groups in kube-system.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pooldeck-events}
rules:
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pooldeck-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pooldeck-events}
subjects: [{kind: ServiceAccount, name: pooldeck, namespace: pooldeck}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pooldeck-events, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pooldeck-events}
subjects: [{kind: ServiceAccount, name: pooldeck, namespace: pooldeck}]
