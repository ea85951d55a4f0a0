"""The control loops, which are the same on a cluster and under `setpoint up`. Start at `reconcile`."""
