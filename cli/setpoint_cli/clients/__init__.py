"""Reaches what is running: under `setpoint up`, or on a cluster."""
