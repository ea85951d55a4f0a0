"""What the gateway tells of its requests: metrics, the access log and spans. Never text or keys."""
