"""Shares among tenants what requests cost outside the steps: time, memory and the bill."""
