#!/bin/sh
# Packages the chart with its images' defaults set: package_chart.sh REPOSITORY VERSION FOLDER.
set -eu
repository=$1 version=$2 folder=$3
root=$(dirname "$0")/..

if ! grep -qxF "version = \"$version\"" "$root/pyproject.toml"; then
    echo "pyproject.toml has another version than $version, which the images would then report." >&2
    exit 1
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -R "$root/charts/setpoint" "$scratch"
sed -e "s|^image:.*|image: $repository/setpoint:$version|" \
    -e "s|^engineImage:.*|engineImage: $repository/setpoint-engine:$version|" \
    -e "s|^cudaImage:.*|cudaImage: $repository/setpoint-engine-cuda:$version|" \
    "$root/charts/setpoint/values.yaml" > "$scratch/setpoint/values.yaml"
helm package "$scratch/setpoint" --version "$version" --app-version "$version" --destination "$folder"
