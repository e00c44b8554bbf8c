# Sandboxes get a namespace of their own, so that the right to make pods reaches none of the hosts' secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: turnhost
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: Namespace
metadata:
  name: turnhost-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
