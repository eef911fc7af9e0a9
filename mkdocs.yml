site_name: poros_py
hooks: [docs/site_hooks.py]
use_directory_urls: false
watch: [README.md, CONTRIBUTING.md, poros_py]

theme: readthedocs

markdown_extensions:
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}  # It takes no line that describes several arguments.
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - docs/installing.md
  - docs/torch-tensorrt.md
  - docs/troubleshooting.md
  - Compiling:
      - docs/compiling.md
      - docs/precision.md
      - docs/optimize.md
      - docs/verification.md
      - docs/quantization.md
      - docs/dtypes.md
      - docs/state.md
      - docs/torchscript.md
      - docs/building.md
  - Running:
      - docs/deploying.md
      - docs/speed.md
      - docs/dynamic-shapes.md
      - docs/scaling.md
  - Paddle:
      - docs/paddle.md
      - docs/diff.md
      - docs/paddle-against-pytorch.md
      - docs/paddle-ops.md
  - Extending:
      - docs/converters.md
      - docs/testing.md
      - docs/simulator.md
      - docs/architecture.md
      - CONTRIBUTING.md
  - Reference:
      - docs/api.md
      - docs/cli.md
      - docs/environment.md
      - docs/supported-ops.md
      - docs/supported-models.md
      - docs/measurements.md
      - docs/format.md
