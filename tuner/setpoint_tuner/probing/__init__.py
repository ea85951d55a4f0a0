"""Probes: load tests of one replica, with a copy of the deployment's own traffic."""
