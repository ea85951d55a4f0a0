apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: search
resources: [../base]
patches:
  - patch: |
      apiVersion: setpoint.dev/v1alpha1
      kind: LLMDeployment
      metadata: {name: assistant}
      spec:
        replicas: 2
        slo: {timeToFirstToken: 1s}
