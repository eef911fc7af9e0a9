# Set the repository variable POROS_PY to what pip should install, such as poros_py's git URL.
name: test

on:
  push:
  pull_request:

permissions:
  contents: read

env:
  POROS_PY: ${{ vars.POROS_PY }}

jobs:
  simulator:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$POROS_PY" . pytest pytest-xdist
      - run: pytest -n auto --poros-executor=simulator --poros-coverage

  gpu:
    needs: simulator
    # A fork's pull request must not run on your own machine.
    if: github.event_name == 'push'
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$POROS_PY" . pytest pytest-xdist
      - run: poros doctor
      # It fails, and never skips, without a GPU.
      - run: pytest -n auto --poros-executor=gpu --poros-coverage --junitxml=junit.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-results
          path: |
            junit.xml
            poros-failures
