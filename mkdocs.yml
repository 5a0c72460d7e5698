# Build with `uv run nox -s docs`, which first gathers the pages and the source under build/.
site_name: offprints
docs_dir: build/docs

theme:
  font: false
  features: [content.code.copy, navigation.indexes]

plugins:
  - search
  - literate-nav
  - mkdocstrings:
      handlers:
        python:
          paths: [build/source]
          options:
            show_source: false
            show_root_toc_entry: false
            show_bases: false
            separate_signature: true
            filters: ["!^_", "!^(log|pair_loss|weighted_terms|needs_reference|[gs]et_extra_state|extra_repr)$"]

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
  - mathml
