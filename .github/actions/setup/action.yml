name: Set up
description: Install uv, and restore the pretrained models that a job downloaded before.

inputs:
  python:
    description: Python's version.
    default: "3.11"
  models:
    description: Whose models to keep, such as a package's name.
    required: true

runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@11f9893b081a58869d3b5fccaea48c9e9e46f990 # v8.3.2
      with:
        python-version: ${{ inputs.python }}
    - uses: actions/cache@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ~/.cache/huggingface/hub
        key: models-${{ inputs.models }}
