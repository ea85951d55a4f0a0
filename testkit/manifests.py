import yaml


def resource(name="chat", **spec):
    return {
        "apiVersion": "setpoint.dev/v1alpha1",
        "kind": "LLMDeployment",
        "metadata": {"name": name},
        "spec": spec,
    }


def gateway(name="front", **spec):
    return resource(name, **spec) | {"kind": "LLMGateway"}


def tuner(name="theirs", **spec):
    return resource(name, **spec) | {"kind": "LLMTuner"}


def write_manifest(path, name="chat", beside=(), **spec):
    path.write_text(yaml.safe_dump_all([resource(name, **spec), *beside]))
    return path


def secret(name, **entries):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries}


def tenant(name):
    return {"name": name, "keySecretRef": {"name": f"{name}-key", "key": "token"}}


TENANT, KEY = tenant("search"), {"name": "keys", "key": "token"}
NGRAM, DRAFT = (
    {"speculative": {"method": "ngram"}},
    {"speculative": {"method": "draft", "model": "org/small"}},
)

# Refused both by `setpoint up`, with this message, and by the API server.
CONTAINER = {"name": "warm", "image": "busybox"}
WRONG_SPECS = [
    ({"pod": {"sidecars": [CONTAINER | {"name": "engine"}]}}, "none of engine"),
    ({"pod": {"sidecars": [CONTAINER], "initContainers": [CONTAINER]}}, "must have different names"),
    (
        {"pod": {"sidecars": [CONTAINER | {"volumeMounts": [{"name": "a", "mountPath": "/a"}]}]}},
        "one of volumes",
    ),
    ({"pod": {"securityContext": {"allowPrivilegeEscalation": True}}}, "allowPrivilegeEscalation"),
    ({"pod": {"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}}}, "IPC_LOCK"),
    ({"pod": {"envFrom": [{"prefix": "A"}]}}, "must have one of secretRef, configMapRef"),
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
    ({"resources": {"limits": {"memroy": "4Gi"}}}, "must name cpu, memory"),
    ({"resources": {"requests": {"memory": "500m"}}}, "must give memory a unit"),
    ({"resources": {"limits": {"memory": 4096}}}, "must give memory a unit"),
    ({"resources": {"limits": {"cpu": -1}}}, "spec.resources.limits.cpu must be a quantity"),
    ({"tenants": [{"name": "search"}]}, "spec.tenants[0].keySecretRef is required"),
    ({"tenants": [TENANT, TENANT]}, "must have different names"),
    ({"tenants": [TENANT | {"weigth": 2}]}, "spec.tenants[0].weigth is not a field (did you mean weight?)"),
    ({"tenants": [TENANT | {"weight": 0}]}, "spec.tenants[0].weight must be from"),
    (
        {"tenants": [TENANT | {"keySecretRef": {"name": "k", "key": "k", "namespace": "other"}}]},
        "keySecretRef.namespace is not a field",
    ),
    ({"tenants": [TENANT | {"keySecretRef": {"name": "../k", "key": "k"}}]}, "keySecretRef.name"),
    ({"autoscaling": {"minReplicas": 3, "maxReplicas": 2}}, "minReplicas (3) must be at most"),
    ({"autoscaling": {"minReplicas": 0}}, "spec.autoscaling.maxReplicas is required"),
    (
        {"engine": {"tensorParallelSize": 2}, "resources": {"limits": {"nvidia.com/gpu": "1"}}},
        "a rank needs its own GPU",
    ),
    ({"engine": {"quantization": "int8"}, "resources": {"limits": {"nvidia.com/gpu": 1}}}, "is for CPUs"),
    ({"engine": {"quantization": "fp8"}}, "spec.engine.quantization must be 'int8' or 'int4'"),
    *(
        ({"model": bad}, "pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER")
        for bad in ("https://example.com/m", "pvc://", "pvc://models/../m", "s3://")
    ),
    ({"model": "s3://bucket/m", "source": {"revision": "main"}}, "are for the hub"),
    ({"source": {"s3": {"region": "eu-west-1"}}}, "source.s3 is for an s3:// model"),
    ({"model": "s3://bucket/m", "source": {"s3": {"endpoint": "minio:9000"}}}, "must be a URL"),
    ({"source": {"cacheClaimName": "My Cache"}}, "must be an object's name"),
    ({"rollout": {"maxSurge": "0%"}}, "can't both be 0"),
    *(({"rollout": {"maxSurge": bad}}, "must be a number of pods") for bad in (-1, "1", "101%")),
    ({"pod": {"labels": {"setpoint.dev/deployment": "other"}}}, "which select pods"),
    ({"pod": {"labels": {"a team": "x"}}}, "must have keys such as"),
    ({"pod": {"nodeSelector": {"spot": True}}}, "spec.pod.nodeSelector.spot must be text, in quotes"),
    ({"pod": {"env": [{"name": "SETPOINT_ADMIN_TOKEN", "value": "x"}]}}, "must not start with SETPOINT_"),
    ({"pod": {"env": [{"name": "A", "valueFrom": {}}]}}, "must have one of secretKeyRef"),
    ({"pod": {"tolerations": [{"efect": "NoSchedule"}]}}, "(did you mean effect?)"),
    (
        {"engine": {"quantization": "int8"}, "resources": {"limits": {"nvidia.com/mig-1g.5gb": 1}}},
        "is for CPUs",
    ),
    ({"gateway": {"ref": "front"}, "tenants": [TENANT]}, "on that LLMGateway"),
    ({"gateway": {"ref": "front", "ingress": {}}}, "on that LLMGateway"),
    ({"gateway": {"ref": "Front"}}, "spec.gateway.ref must be at most 45"),
    ({"gateway": {"ingress": {"host": "https://a.example"}}}, "must be a host name"),
    ({"gateway": {"httpRoute": {}}}, "spec.gateway.httpRoute.parentRefs is required"),
    ({"rollout": {"canary": {"percent": 100}}}, "spec.rollout.canary.percent must be from 1 to 50"),
    ({"adapters": [{"name": "a", "model": "/a"}] * 2}, "must have different names"),
    ({"servedModelName": "a", "adapters": [{"name": "a", "model": "/a"}]}, "the model's own name"),
    ({"adapters": [{"name": "a", "model": "s3://bucket/a"}]}, "a Hugging Face id or a folder"),
    ({"pod": {"volumes": [{"name": "a"}]}}, "must have one of persistentVolumeClaim"),
    ({"pod": {"volumes": [{"name": "cache", "emptyDir": {}}]}}, "which the operator uses"),
    ({"pod": {"volumeMounts": [{"name": "a", "mountPath": "/a"}]}}, "must name one of volumes"),
    ({"servedModelName": "café"}, "must be printable ASCII"),
    ({"engine": {"numSpeculativeTokens": 0}}, "need engine.speculative"),
    ({"tuning": {"bounds": {"numSpeculativeTokens": {"max": 2}}}}, "need engine.speculative"),
    ({"engine": NGRAM | {"numSpeculativeTokens": 17}}, "numSpeculativeTokens must be from 0 to 16"),
    (
        {
            "engine": NGRAM | {"numSpeculativeTokens": 0},
            "tuning": {"bounds": {"numSpeculativeTokens": {"min": 1}}},
        },
        "must be from 1 to 16, as tuning.bounds",
    ),
    ({"engine": {"speculative": {"method": "draft"}}}, "method draft needs a model"),
    ({"engine": {"speculative": {"method": "ngram", "model": "a"}}}, "method ngram takes none"),
    ({"engine": DRAFT, "resources": {"limits": {"nvidia.com/gpu": 1}}}, "method draft needs runtime: vllm"),
    ({"nodes": 2}, "nodes is for runtime: vllm"),
    ({"runtime": "sglang"}, "spec.runtime must be 'setpoint' or 'vllm'"),
    ({"engine": {"extraArgs": ["--enforce-eager"]}}, "is for runtime: vllm"),
    *(
        ({"runtime": "vllm"} | fields, message)
        for fields, message in [
            ({"model": "--config=x"}, "must not start with a dash"),
            ({"engine": {"extraArgs": ["--max-num-seqs", "8"]}}, "must not be --max-num-seqs"),
            (
                {"engine": {"extraArgs": ["--max_num_batched_token=8"]}},
                "must not be --max-num-batched-tokens",
            ),
            ({"engine": {"extraArgs": ["--api-key x"]}}, "set spec.tenants"),
            ({"engine": {"extraArgs": ["-tp", "2"]}}, "set engine.tensorParallelSize"),
            ({"engine": {"quantization": "int8"}}, "engine.quantization has no meaning"),
            ({"engine": {"kernels": "cpu"}}, "engine.kernels has no meaning"),
            ({"engine": {"admission": "static"}}, "engine.admission has no meaning"),
            ({"engine": {"preemptionMode": "swap"}}, "engine.preemptionMode has no meaning"),
            ({"tuning": {"bounds": {"gpuMemoryUtilization": {"max": 0.9}}}}, "isn't tuned"),
            ({"engine": NGRAM, "tuning": {"bounds": {"numSpeculativeTokens": {"max": 2}}}}, "isn't tuned"),
            ({"engine": NGRAM | {"extraArgs": ["--speculative-config={}"]}}, "but not both"),
        ]
    ),
    ({"pod": {"affinity": {"nodeAfinity": {}}}}, "(did you mean nodeAffinity?)"),
]

# Lines of a spec that kubectl's YAML reads in its own way, and whether `kubectl apply` then takes them.
SPELLINGS = {
    "servedModelName: y": False,
    "servedModelName: 'y'": True,
    "servedModelName: 09": False,
    "suspend: N": True,
    "replicas: 0o10": True,
    "pricePerHour: +.5": True,
    "pod: {labels: {on: a, 1: b, empty: }}": True,
    "pod: {env: [{name: A, value: n}]}": False,
    "resources: {limits: {memory: }}": True,
    "tenants: [null]": False,
}


def spelled(line):
    return f"{yaml.safe_dump(resource(model='m'))}  {line}\n"


# Taken by both.
RIGHT_SPECS = [
    {
        "runtime": "vllm",
        "nodes": 2,
        "engine": {"tensorParallelSize": 16},
        "resources": {"limits": {"nvidia.com/gpu": 8}},
    },
    {"runtime": "vllm", "resources": {"limits": {"amd.com/gpu": 1}}, "pod": {"image": "rocm/vllm"}},
    {
        "pod": {
            "envFrom": [{"secretRef": {"name": "all"}, "prefix": "A_"}],
            "env": [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
            "schedulerName": "volcano",
            "terminationGracePeriodSeconds": 900,
            "securityContext": {"runAsUser": 1000, "fsGroup": 1000, "readOnlyRootFilesystem": False},
            "volumes": [{"name": "shared", "emptyDir": {}}],
            "initContainers": [CONTAINER | {"volumeMounts": [{"name": "shared", "mountPath": "/out"}]}],
            "sidecars": [CONTAINER | {"name": "logs", "ports": [{"containerPort": 2020}]}],
        }
    },
    {
        "gateway": {"ref": "front", "shedding": "Never"},
        "rollout": {"canary": {}},
        "adapters": [{"name": "legal", "model": "/lora/legal"}],
        "pod": {
            "volumes": [{"name": "lora", "emptyDir": {}}],
            "volumeMounts": [{"name": "lora", "mountPath": "/lora"}],
        },
    },
    {
        "runtime": "vllm",
        "engine": {"extraArgs": ["--enforce-eager", "--seed", "1", "--max-loras=2", "-O3", "{}"]},
    },
    {"engine": {"gpuMemoryUtilization": 1}, "tuning": {"bounds": {"gpuMemoryUtilization": {"min": 0.5}}}},
    {
        "engine": DRAFT | {"numSpeculativeTokens": 0},
        "tuning": {"bounds": {"numSpeculativeTokens": {"max": 0}}},
    },
    {"runtime": "vllm", "engine": DRAFT, "resources": {"limits": {"nvidia.com/gpu": 1}}},
    {"runtime": "vllm", "engine": {"extraArgs": ["--speculative-config", "{}"]}},
    {"engine": {"tensorParallelSize": 2, "quantization": "int8"}},
    {"engine": {"tensorParallelSize": 2}, "resources": {"limits": {"nvidia.com/gpu": 2, "memory": 1 << 30}}},
    {"model": "pvc://models/llama/8b", "rollout": {"maxSurge": 0, "maxUnavailable": "25%"}},
    {
        "model": "s3://models/llama",
        "source": {"s3": {"credentialsSecretName": "aws", "region": "eu-west-1"}, "cacheClaimName": "cache"},
        "tenants": [TENANT],
        "pod": {
            "labels": {"example.com/team": "search"},
            "env": [{"name": "A", "value": "1"}, {"name": "B", "valueFrom": {"secretKeyRef": KEY}}],
            "affinity": {
                "podAntiAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": [
                        {
                            "topologyKey": "kubernetes.io/hostname",
                            "labelSelector": {"matchLabels": {"a": "b"}},
                        }
                    ]
                }
            },
        },
    },
]
