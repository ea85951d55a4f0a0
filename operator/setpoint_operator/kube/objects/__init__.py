"""Kubernetes objects, as pure functions of a spec. Start at `children`."""
