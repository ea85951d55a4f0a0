"""Scenario files, and running the whole system through one on a virtual clock."""
