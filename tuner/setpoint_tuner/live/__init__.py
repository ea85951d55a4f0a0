"""The I/O around the decision: engines, gateways, and the processes that search."""
