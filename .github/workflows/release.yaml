name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

jobs:
  chart:
    runs-on: ubuntu-24.04
    outputs:
      repository: ${{ steps.names.outputs.repository }}
      version: ${{ steps.names.outputs.version }}
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
      - id: names
        # An image's name has no capitals, and an owner's may.
        run: |
          echo "repository=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"
          echo "version=${GITHUB_REF_NAME#v}" >> "$GITHUB_OUTPUT"
      - env:
          REPOSITORY: ${{ steps.names.outputs.repository }}
          VERSION: ${{ steps.names.outputs.version }}
        run: scripts/package_chart.sh "$REPOSITORY" "$VERSION" dist
      - uses: actions/upload-artifact@v4
        with:
          name: chart
          path: dist

  images:
    needs: chart
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      matrix:
        include:
          - {target: control, name: setpoint}
          - {target: engine, name: setpoint-engine}
          - {target: cuda, name: setpoint-engine-cuda}
    steps:
      - uses: actions/checkout@v5
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - env:
          TARGET: ${{ matrix.target }}
          IMAGE: ${{ needs.chart.outputs.repository }}/${{ matrix.name }}:${{ needs.chart.outputs.version }}
        run: |
          docker build --target "$TARGET" --tag "$IMAGE" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker push "$IMAGE"

  # Last, so that no published chart names an image that is missing.
  publish:
    needs: [chart, images]
    runs-on: ubuntu-24.04
    steps:
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v4
        with:
          name: chart
      - env:
          TOKEN: ${{ github.token }}
          REPOSITORY: ${{ needs.chart.outputs.repository }}
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm push setpoint-*.tgz "oci://$REPOSITORY/charts"
