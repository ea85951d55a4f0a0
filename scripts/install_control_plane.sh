#!/bin/sh
# Installs a Kubernetes control plane, a Valkey, and the tools that read our chart and workflows, from conda-forge into the folder $1.
set -eu
prefix=$1

installer=$(command -v micromamba || command -v mamba || command -v conda || true)
if [ -z "$installer" ]; then
    echo "The cluster tests need a Kubernetes control plane, which comes from conda-forge." >&2
    echo "Put micromamba, mamba or conda on your PATH. Only the slow tests need it." >&2
    exit 1
fi
rm -rf "$prefix"
"$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    'kubernetes-server=1.34' 'kubernetes-client=1.34' etcd kubernetes-helm prometheus kustomize lua actionlint shellcheck \
    valkey-server

# conda-forge's Prometheus comes without promtool. Debian's is unpacked here, which needs no root.
if promtool=$(command -v promtool); then
    ln -s "$promtool" "$prefix/bin/promtool"
elif command -v apt-get >/dev/null; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
    mkdir -p lists/partial
    apt() { apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch" -o APT::Sandbox::User="$(id -un)" "$@"; }
    apt update
    apt download promtool 2>/dev/null || apt download prometheus  # one package until Debian 13
    dpkg-deb --extract ./*.deb unpacked
    cp unpacked/usr/bin/promtool "$prefix/bin/"
else
    echo "The alert tests need promtool, which comes with Prometheus. Put it on your PATH." >&2
    exit 1
fi
