"""Real kubelets, containerd and kube-proxy, kept apart from the machine. Start at `sandbox`."""
