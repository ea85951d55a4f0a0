#!/bin/sh
# Installs etcd, the Kubernetes servers, kubectl, Helm, Kustomize, Prometheus and Lua from conda-forge into the folder $1.
set -eu
prefix=$1

installer=$(command -v micromamba || command -v mamba || command -v conda || true)
if [ -z "$installer" ]; then
    echo "The cluster tests need a Kubernetes control plane, which comes from conda-forge." >&2
    echo "Put micromamba, mamba or conda on your PATH, or leave those tests out: make test ARGS='-m \"not cluster\"' CONTROL_PLANE=" >&2
    exit 1
fi
rm -rf "$prefix"
"$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    'kubernetes-server=1.34' 'kubernetes-client=1.34' etcd kubernetes-helm prometheus kustomize lua
