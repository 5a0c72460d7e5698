name: Release

on:
  push:
    tags: ["offprints-*-v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      distribution: ${{ steps.tag.outputs.distribution }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@11f9893b081a58869d3b5fccaea48c9e9e46f990 # v8.3.2
        with:
          enable-cache: false
      - name: Check the tag against the package's version
        id: tag
        run: |
          distribution="${GITHUB_REF_NAME%-v*}"
          declared=$(uv version --package "$distribution" --short)
          if [ "$declared" != "${GITHUB_REF_NAME##*-v}" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but $distribution is at $declared."
            exit 1
          fi
          echo "distribution=$distribution" >> "$GITHUB_OUTPUT"
      - name: Build
        run: uv build --package "$DISTRIBUTION" --no-sources
        env:
          DISTRIBUTION: ${{ steps.tag.outputs.distribution }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: dist
          path: dist/

  test:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          models: ${{ needs.build.outputs.distribution }}
      - name: Run the package's tests, and use it alone from a wheel
        run: |
          name="${DISTRIBUTION#offprints-}"
          uv run --only-group dev nox -s "tests($name-3.11-pinned)" "build($name)"
        env:
          DISTRIBUTION: ${{ needs.build.outputs.distribution }}

  publish:
    needs: [build, test]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    # One environment a package: a pending trusted publisher is tied to one of each.
    environment: release-${{ needs.build.outputs.distribution }}
    permissions:
      id-token: write # For trusted publishing. This job runs none of the repository's code.
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
