site_name: linf-plugins
site_description: Certified ℓ∞-dist nets and pyramid adversarial training for timm and torchattacks
strict: true
theme:
  name: readthedocs
  highlightjs: false # it would be loaded from a CDN
  navigation_depth: 2
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false # named tuples document their fields as arguments, and the tests check all of these
            docstring_section_style: list
            filters: ["!^_", "!^forward$", "!^extra_repr$"]
            heading_level: 4
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false
nav:
  - Start:
      - index.md
      - tutorial.md
  - Train:
      - models.md
      - data.md
      - training.md
      - relaxations.md
      - pyramid.md
      - extending.md
  - Measure:
      - proofs.md
      - evaluation.md
      - comparing.md
  - Deploy:
      - pruning.md
      - export.md
      - verifiers.md
  - Reference:
      - devices.md
      - kernels.md
      - results.md
      - api.md
