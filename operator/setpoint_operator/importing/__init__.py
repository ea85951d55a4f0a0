"""Turns a vLLM Deployment, or a `vllm serve` command line, into an LLMDeployment. Pure."""
