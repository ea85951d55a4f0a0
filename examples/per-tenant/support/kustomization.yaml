apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: support
resources: [../base]
patches:
  - patch: |
      apiVersion: setpoint.dev/v1alpha1
      kind: LLMDeployment
      metadata: {name: assistant}
      spec:
        autoscaling: {minReplicas: 0, maxReplicas: 2}
