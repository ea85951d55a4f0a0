"""How much room there is for KV blocks, and where they are kept: on the host, or on a GPU."""
