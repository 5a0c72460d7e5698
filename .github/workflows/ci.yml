name: CI

# The changed packages and their dependants, at the pinned versions. weekly.yml has the rest.
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          models: together
      - run: uv run nox -s lint types docs together pins
      - name: Check that the pins are current
        run: git diff --exit-code pyproject.toml

  affected:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      packages: ${{ steps.list.outputs.packages }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0
      - id: list
        # After a first or a forced push there is no base, and every file counts as changed.
        run: |
          packages=$( (git diff --no-renames --name-only "$BASE...HEAD" || git ls-files) | python3 .ci/affected.py)
          echo "packages=$packages" >> "$GITHUB_OUTPUT"
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}

  tests:
    needs: affected
    if: needs.affected.outputs.packages != '[]'
    name: ${{ matrix.package }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        package: ${{ fromJSON(needs.affected.outputs.packages) }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          models: ${{ matrix.package }}
      - run: uv run --only-group dev nox -s "tests($PACKAGE-3.11-pinned)"
        env:
          PACKAGE: ${{ matrix.package }}
