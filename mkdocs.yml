site_name: unperturb
site_description: Diffusion purification for image classifiers
use_directory_urls: false  # so that site/index.html opens without a server
theme:
  name: readthedocs
extra_css: [tables.css]
hooks: [docs/hook.py]
exclude_docs: |
  hook.py
  __pycache__/

nav:
  - Overview: index.md
  - Tutorials:
      - tutorial-engineer.md
      - tutorial-researcher.md
  - Guide:
      - methods.md
      - auditing.md
      - deploying.md
      - training.md
  - Results:
      - results.md
      - papers.md
      - results/tables.md
  - Reference:
      - reference/commands.md
      - reference/inputs.md
      - reference/methods.md
      - reference/attacks.md
      - reference/warnings.md
      - reference/routes.md
      - reference/report.md
      - reference/api.md
  - Project:
      - contributing.md
      - changelog.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # reading the source is enough, and importing torch is slow
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # griffe does not know that @checked makes a dataclass
