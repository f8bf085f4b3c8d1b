"""Specs that the API server and `parse_pipeline` must judge alike, as people would type them."""

HEADER = "apiVersion: omni-operator.dev/v1alpha1\nkind: OmniPipeline\n"


def pipeline_text(fields, name="case"):
    return f"{HEADER}metadata: {{name: {name}}}\nspec: {{model: org/model, {fields}}}\n"


def stage(fields):
    return f"stages: [{{name: talker, {fields}}}]"


_LARGEST_STAGES = [{"name": f"{n:s>63}", "id": n, "gpuIndices": list(range(64))} for n in range(16)]

GOOD = {
    "bare": "",
    "no-instances": "replicas: 0",
    "whole-float": "replicas: 2.0",
    "yaml-booleans": "offline: yes, suspend: Off",
    "nulls": "replicas: null, stages: null, connector: {type: ~}, service: {annotations: {a: null}}",
    "date-as-revision": "modelRevision: 2026-01-31",
    "engine-keys": stage("engine: {max_num_seqs: 4, default_sampling_params: {stop: [a], top_p: 1.0}}"),
    "quantities": stage("resources: {requests: {cpu: 0.5, memory: 8Gi}, limits: {cpu: 2, memory: '1e9'}}"),
    "buffer-in-bytes": "connector: {bufferSize: 1073741824, bufferTTLSeconds: 5}",
    "engine-spelling": "stages: [{name: Token2Wav_1, shareGpusWith: talker, gpuIndices: [0, 1]}]",
    "equal-bounds": "autoscaling: {minReplicas: 2, maxReplicas: 2}",
    "only-max": stage("autoscaling: {maxReplicas: 1}"),
    "no-surge": "rollout: {maxSurge: 0, maxUnavailable: 25%}",
    "default-surge": "rollout: {maxUnavailable: 0}",
    "pod-scope": "connector: {sharedMemory: {scope: Pod}}",
    "node-scope-with-auto": "connector: {type: Auto, sharedMemory: {scope: Node}}",
    "env": stage("env: [{name: A, value: ''}, {name: B, valueFrom: {secretKeyRef: {name: s, key: k}}}]"),
    "route": "route: {parentRefs: [{name: gateway}], hostnames: ['*.example.com']}",
    "secret": "apiKeySecretRef: {name: a.b, key: API_KEY}",
    "most-stages": f"stages: {_LARGEST_STAGES}",
}

# The fields, and the path that both must name.
BAD = {
    "misspelt": ("stages: [{name: a}, {name: b, gpuz: 1}]", "spec.stages[1].gpuz"),
    "snake-case": ("model_revision: main", "spec.model_revision"),
    "wrong-case": ("connector: {bufferTtlSeconds: 5}", "spec.connector.bufferTtlSeconds"),
    "quoted-number": ("replicas: '2'", "spec.replicas"),
    "fraction": (stage("gpus: 0.5"), "spec.stages[0].gpus"),
    "boolean-as-number": ("replicas: true", "spec.replicas"),
    "quoted-boolean": ("offline: 'true'", "spec.offline"),
    "number-as-text": (stage("env: [{name: A, value: 1}]"), "spec.stages[0].env[0].value"),
    "negative": ("replicas: -1", "spec.replicas"),
    "too-many": ("replicas: 1001", "spec.replicas"),
    "empty-text": ("image: ''", "spec.image"),
    "enum": ("connector: {type: sharedmemory}", "spec.connector.type"),
    "null-item": ("servedModelNames: [null]", "spec.servedModelNames[0]"),
    "text-as-list": ("servedModelNames: one", "spec.servedModelNames"),
    "list-as-mapping": ("engine: [a]", "spec.engine"),
    "nameless-stage": ("stages: [{gpus: 1}]", "spec.stages[0].name"),
    "stage-name": ("stages: [{name: 'a b'}]", "spec.stages[0].name"),
    "too-many-stages": (f"stages: {[{'name': f's{n}'} for n in range(17)]}", "spec.stages"),
    "quantity": ("connector: {bufferSize: 1GB}", "spec.connector.bufferSize"),
    "negative-quantity": ("connector: {bufferSize: -1}", "spec.connector.bufferSize"),
    "fractional-bytes": ("connector: {bufferSize: 1.5}", "spec.connector.bufferSize"),
    "resource": (stage("resources: {limits: {memory: 8 Gi}}"), "spec.stages[0].resources.limits.memory"),
    "percentage": ("rollout: {maxSurge: '1'}", "spec.rollout.maxSurge"),
    "secret-name": ("apiKeySecretRef: {name: My_Secret, key: k}", "spec.apiKeySecretRef.name"),
    "hostname": ("route: {parentRefs: [{}], hostnames: ['http://a']}", "spec.route.hostnames[0]"),
    "no-gateway": ("route: {parentRefs: []}", "spec.route.parentRefs"),
    "same-name": ("stages: [{name: a}, {name: a}]", "spec.stages"),
    "min-above-max": ("autoscaling: {minReplicas: 3, maxReplicas: 2}", "spec.autoscaling.minReplicas"),
    "sleep-with-no-router": ("autoscaling: {minReplicas: 0, maxReplicas: 2}", "spec.autoscaling.minReplicas"),
    "stage-that-sleeps": (
        stage("autoscaling: {minReplicas: 0, maxReplicas: 2}"),
        "spec.stages[0].autoscaling.minReplicas",
    ),
    "stage-min-above-max": (
        stage("autoscaling: {minReplicas: 3, maxReplicas: 2}"),
        "spec.stages[0].autoscaling.minReplicas",
    ),
    "pod-scope-with-mooncake": (
        "connector: {type: Mooncake, sharedMemory: {scope: Pod}}",
        "spec.connector.sharedMemory.scope",
    ),
    "two-values": (stage("env: [{name: A, value: a, valueFrom: {}}]"), "spec.stages[0].env[0].valueFrom"),
    "two-counts": (stage("replicas: 2, autoscaling: {maxReplicas: 4}"), "spec.stages[0].replicas"),
    "self-sharing": (stage("shareGpusWith: Talker"), "spec.stages[0].shareGpusWith"),
    "same-gpu": (stage("gpuIndices: [1, 1]"), "spec.stages[0].gpuIndices"),
    "no-budget": ("rollout: {maxSurge: 0}", "spec.rollout.maxSurge"),
    "no-budget-in-percent": ("rollout: {maxSurge: 0%, maxUnavailable: 0%}", "spec.rollout.maxSurge"),
    "same-stage": ("stages: [{name: a-b}, {name: A_b}]", "spec.stages"),
    "devices": (stage("engine: {devices: '0,1'}"), "spec.stages[0].engine.devices"),
    "num-replicas": (stage("engine: {num_replicas: 2}"), "spec.stages[0].engine.num_replicas"),
    "stage-id": (stage("engine: {stage_id: 0}"), "spec.stages[0].engine.stage_id"),
    "engine-env": (stage("engine: {env: {A: b}}"), "spec.stages[0].engine.env"),
    "inputs": (stage("engine: {input_connectors: {a: b}}"), "spec.stages[0].engine.input_connectors"),
    "outputs": (stage("engine: {output_connectors: {}}"), "spec.stages[0].engine.output_connectors"),
    "connectors": ("engine: {connectors: {a: {name: b}}}", "spec.engine.connectors"),
    "async-chunk": ("engine: {async_chunk: false}", "spec.engine.async_chunk"),
    "two-ways-to-a-gpu": (
        "gpu: {deviceClassName: gpu.nvidia.com, resourceName: nvidia.com/gpu}",
        "spec.gpu.deviceClassName",
    ),
    "dead-key": (
        "connector: {options: {shm_threshold_bytes: 0}}",
        "spec.connector.options.shm_threshold_bytes",
    ),
    "same-id": ("stages: [{name: a, id: 0}, {name: b}, {name: c, id: 0}]", "spec.stages"),
}

_SPEC = "spec: {model: org/model}\n"
GOOD_FILES = {name: pipeline_text(fields, name) for name, fields in GOOD.items()} | {
    "longest-name": pipeline_text("", "a" * 253),
    "dotted-name": pipeline_text("", "0.qwen2.5"),
    "with-status": pipeline_text("", "with-status") + "status: {}\n",
    "labelled": f"{HEADER}metadata: {{name: l, labels: {{a.b/c: '1'}}, creationTimestamp: null}}\n{_SPEC}",
}
BAD_FILES = {name: (pipeline_text(fields, name), path) for name, (fields, path) in BAD.items()} | {
    "no-spec": (f"{HEADER}metadata: {{name: no-spec}}\n", "spec"),
    "upper-case-name": (pipeline_text("", "Qwen"), "metadata.name"),
    "long-name": (pipeline_text("", "a" * 254), "metadata.name"),
    "outdented": (pipeline_text("", "outdented") + "replicas: 2\n", "replicas"),
    "stray-metadata": (
        f"{HEADER}metadata: {{name: stray-metadata, lables: {{}}}}\n{_SPEC}",
        "metadata.lables",
    ),
    "label-value": (
        f"{HEADER}metadata: {{name: label-value, labels: {{a: org/model}}}}\n{_SPEC}",
        "metadata.labels",
    ),
    "label-key": (f"{HEADER}metadata: {{name: label-key, labels: {{a b: c}}}}\n{_SPEC}", "metadata.labels"),
}
