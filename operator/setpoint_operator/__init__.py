"""The LLMDeployment type, and the control loop that makes one true. Start at `reconcile`."""
