# Add this folder to `components` in the Kustomization that installs Argo CD.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: argocd-cm
    behavior: merge
    files:
      - resource.customizations.health.setpoint.dev_LLMDeployment=health.lua
      - resource.customizations.health.setpoint.dev_LLMGateway=health.lua
      - resource.customizations.health.setpoint.dev_LLMTuner=health.lua
    options:
      disableNameSuffixHash: true
