# Build with `uv run nox -s docs`, which first gathers the pages and the source under build/.
site_name: offprints
docs_dir: build/docs

theme:
  font: false
  features: [content.code.copy, navigation.indexes]

extra_css: [docs/site.css]

plugins:
  - search
  - literate-nav
  - mkdocstrings:
      handlers:
        python:
          paths: [build/source]
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            merge_init_into_class: true
            # bsa-audit's tests inherit their interface. What trainers inherit is not public.
            inherited_members: [update, epsilon, pairs, rejected, rejected_at, history, save, load]
            show_signature_annotations: true
            docstring_section_style: list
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
