"""What the resources are called, and what they may be named."""

GROUP, VERSION = "setpoint.dev", "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND, PLURAL = "LLMDeployment", "llmdeployments"
GATEWAY_KIND, GATEWAY_PLURAL = "LLMGateway", "llmgateways"
TUNER_KIND, TUNER_PLURAL = "LLMTuner", "llmtuners"
GROUP_KIND, GROUP_API_VERSION = "LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1"
# It names a Service, and leaves room for the suffixes of its other children.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,43}[a-z0-9])?$"
NAME_RULE = "must be at most 45 lower-case letters, digits and dashes, and start with a letter"
