name: Weekly

# Every package on each Python at the pinned, lowest and newest versions, its wheel and its demo.
on:
  schedule:
    - cron: "0 5 * * 1" # New releases of dependencies arrive without a push.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@11f9893b081a58869d3b5fccaea48c9e9e46f990 # v8.3.2
      - id: list
        run: |
          sessions=$(uv run --only-group dev nox --list --json -s tests build demo rehearse deepspeed |
            jq -c '[.[] | {session, python: (.python // "3.11"), models: (.name + "-" + (.call_spec.name // ""))}]')
          echo "sessions=$sessions" >> "$GITHUB_OUTPUT"

  session:
    needs: list
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.sessions) }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          python: ${{ matrix.python }}
          models: ${{ matrix.models }}
      - run: uv run --only-group dev nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
