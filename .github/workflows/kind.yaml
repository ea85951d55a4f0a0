name: Cluster tests on kind

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: helm/kind-action@v1
        with:
          cluster_name: setpoint
      - name: Build the images, and load them
        run: |
          docker build --target control --tag setpoint:test .
          docker build --target engine --tag setpoint-engine:test .
          kind load docker-image --name setpoint setpoint:test setpoint-engine:test
      - name: Test
        env:
          SETPOINT_TEST_KUBECONFIG: ${{ runner.temp }}/kind.yaml
          SETPOINT_TEST_VALUES: ${{ runner.temp }}/images.yaml
        run: |
          kind get kubeconfig --name setpoint > "$SETPOINT_TEST_KUBECONFIG"
          echo '{image: "setpoint:test", engineImage: "setpoint-engine:test"}' > "$SETPOINT_TEST_VALUES"
          make test-slow ARGS='tests/e2e -m cluster' VLLM=
