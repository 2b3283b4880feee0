site_name: pymmperf
site_description: The performance layer for training multimodal models with PyTorch
site_dir: build/site
use_directory_urls: false  # The site then opens from a folder, with no server.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/

nav:
  - Start:
      - index.md
      - Overview: overview.md
      - predicting.md
  - Guides:
      - training-loop.md
      - trainers.md
      - migration.md
      - rl.md
      - troubleshooting.md
  - Reference:
      - Public names: api.md
      - transformers.md
      - families.md
      - tokens.md
      - encoders.md
      - balancing.md
      - losses.md
      - layouts.md
      - mindspeed.md
      - ops.md
      - backends.md
      - cuda.md
      - ascend.md
      - benchmarks.md
  - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub makes, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py:Examples]
            docstring_options:
              warn_missing_types: false  # One entry may describe several arguments.
              warn_unknown_params: false
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
