"""HTTP: who may call, and how one request is carried from its first byte to its last."""
