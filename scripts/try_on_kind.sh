#!/bin/sh
# Makes a kind cluster, installs Setpoint in it, and serves the example. Your own kubeconfig is left alone.
set -eu
cd "$(dirname "$0")/.."
for program in docker kind kubectl helm; do
    command -v "$program" >/dev/null || { echo "This needs $program on your PATH." >&2; exit 1; }
done
mkdir -p build
export KUBECONFIG="$PWD/build/kind.yaml"

if kind get clusters | grep -qx setpoint; then
    kind export kubeconfig --name setpoint
else
    kind create cluster --name setpoint
fi
tag=$(date +%s) # a new one each time, or running pods would keep the last build
docker build --target control --tag "setpoint:$tag" .
docker build --target engine --tag "setpoint-engine:$tag" .
kind load docker-image --name setpoint "setpoint:$tag" "setpoint-engine:$tag"
helm upgrade --install setpoint charts/setpoint --namespace setpoint --create-namespace --wait \
    --set image="setpoint:$tag" --set engineImage="setpoint-engine:$tag"
kubectl apply -f examples/chat.yaml
kubectl wait llm/chat --for=condition=Ready --timeout=15m

cat <<END
It is serving. To send it a request:
  export KUBECONFIG="$KUBECONFIG"
  kubectl port-forward service/chat 8000 &
  curl localhost:8000/v1/completions -d '{"prompt": "Hello"}'
To remove it all: kind delete cluster --name setpoint
END
