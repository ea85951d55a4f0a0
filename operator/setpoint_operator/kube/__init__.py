"""The Kubernetes back end: pods, with state in the resource's status."""
