site_name: jaxgp
hooks: [docs/hooks.py]
exclude_docs: "*.py"
theme: {name: readthedocs}
validation: {anchors: warn, unrecognized_links: warn, omitted_files: warn}
not_in_nav: examples/*
markdown_extensions: [tables, fenced_code, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            extensions: [docs/hooks.py:Doctests]
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - index.md
  - tutorial/index.md
  - How to:
      - how-to/research.md
      - how-to/training.md
      - how-to/series.md
      - how-to/maps.md
      - how-to/classification.md
      - optimisation.md
      - how-to/devices.md
  - Manual:
      - conventions.md
      - tables.md
      - kernels.md
      - tuning.md
      - observations.md
      - likelihoods.md
      - composing.md
      - solvers.md
      - precision.md
      - devices.md
      - ecosystem.md
      - migrating.md
      - extending.md
  - Reference:
      - reference/models.md
      - reference/posteriors.md
      - reference/fits.md
      - reference/kernels.md
      - reference/likelihoods.md
      - reference/solvers.md
      - reference/acquisition.md
      - reference/ecosystem.md
      - reference/extending.md
  - Project:
      - benchmarks.md
      - architecture.md
      - changelog.md
