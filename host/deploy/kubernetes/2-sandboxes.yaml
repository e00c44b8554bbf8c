# The driver makes no pod without this policy. It is here so that hosts need no right to write policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: turnhost-sandboxes
  namespace: turnhost-sandboxes
spec:
  podSelector:
    matchExpressions:
      - { key: turnhost.owner, operator: Exists }
  policyTypes: [Ingress, Egress]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: turnhost
  namespace: turnhost-sandboxes
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  # Over WebSockets it is `get`, and over SPDY `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    resourceNames: [turnhost-sandboxes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: turnhost
  namespace: turnhost-sandboxes
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: turnhost }
subjects:
  - { kind: ServiceAccount, name: turnhost, namespace: turnhost }
