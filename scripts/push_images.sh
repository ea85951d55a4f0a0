#!/bin/sh
# Builds the images, pushes them, and prints the command that installs them: push_images.sh REGISTRY [cuda].
set -eu
registry=${1:?give a registry that your cluster can pull from, as in: make images REGISTRY=registry.example.com/team}
cd "$(dirname "$0")/.."
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
docker=${DOCKER:-docker}
values=""

push() { # the Dockerfile's target, the image's name, and the chart's value for it
    image="${registry%/}/$2:$version"
    "$docker" build --target "$1" --tag "$image" . >&2
    "$docker" push "$image" >&2
    values="$values --set $3=$image"
}

push control setpoint image
push engine setpoint-engine engineImage
if [ "${2:-}" = cuda ]; then
    push cuda setpoint-engine-cuda cudaImage
fi
echo "helm upgrade --install setpoint charts/setpoint --namespace setpoint --create-namespace$values"
