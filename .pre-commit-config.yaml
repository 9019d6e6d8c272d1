# The hooks run the tools that `pip install -e ".[dev]"` installs, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: lint-imports
        name: import layers
        entry: lint-imports
        language: system
        types: [python]
        pass_filenames: false
