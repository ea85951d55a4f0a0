apiVersion: v1
kind: Namespace
metadata:
  name: tenant  # each overlay renames it
  labels:
    pod-security.kubernetes.io/enforce: restricted
