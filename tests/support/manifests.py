import yaml


def resource(name="chat", **spec):
    return {
        "apiVersion": "setpoint.dev/v1alpha1",
        "kind": "LLMDeployment",
        "metadata": {"name": name},
        "spec": spec,
    }


def write_manifest(path, name="chat", **spec):
    path.write_text(yaml.safe_dump(resource(name, **spec)))
    return path


# Refused both by `setpoint up`, with this message, and by the API server.
WRONG_SPECS = [
    (
        {"tuning": {"bounds": {"maxNumSeqs": {"min": 9}, "maxNumBatchedTokens": {"max": 8}}}},
        "tuning.bounds.maxNumSeqs.min must be at most",
    ),
    ({"replicas": -1}, "spec.replicas must be from 0 to 1024, not -1"),
    ({"replicas": "two"}, "spec.replicas must be a valid integer, not 'two'"),
    ({"engine": {"maxNumSeq": 4}}, "spec.engine.maxNumSeq is not a field (did you mean maxNumSeqs?)"),
    ({"engine": {"maxNumSeqs": 0}}, "spec.engine.maxNumSeqs must be from 1 to"),
    ({"engine": {"maxNumSeqs": 2000}}, "engine.maxNumSeqs must be from 1 to 1024, or raise engine.capacity"),
    ({"engine": {"gpuMemoryUtilization": 90}}, "must be above 0 and at most 1, not 90"),
    (
        {"engine": {"maxNumSeqs": 64, "maxNumBatchedTokens": 32}},
        "maxNumSeqs (64) must be at most maxNumBatchedTokens (32)",
    ),
    ({"engine": {"chunkSize": 64, "maxNumBatchedTokens": 32}}, "chunkSize (64) must be at most"),
    (
        {"engine": {"maxNumSeqs": 9}, "tuning": {"bounds": {"maxNumSeqs": {"max": 8}}}},
        "must be from 1 to 8, as tuning.bounds",
    ),
    ({"tuning": {"bounds": {"chunkSize": {"min": 9, "max": 8}}}}, "min (9) must be at most max (8)"),
    (
        {"tuning": {"mode": "apply"}},
        "spec.tuning.mode must be 'Apply', 'Recommend' or 'Disabled', not 'apply'",
    ),
    ({"slo": {"percentile": 100}}, "spec.slo.percentile must be from 50 to 99.9"),
    ({"slo": "8s"}, "spec.slo must be a mapping of percentile, latency"),
    *(
        ({"slo": {"latency": bad}}, "spec.slo.latency must be a duration above zero")
        for bad in (8, "8", "0s", "-1s", "soon")
    ),
    ({"resources": {"limits": {"memory": "4GB"}}}, "spec.resources.limits.memory must be a quantity"),
    ({"tenants": [{"name": "search"}]}, "spec.tenants is not a field"),
]
