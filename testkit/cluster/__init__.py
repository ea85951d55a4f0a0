"""A real Kubernetes control plane, and nodes for it."""
