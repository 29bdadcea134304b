name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # The tests install the last release from the history.
      - uses: actions/setup-python@v6
        with:
          python-version: '3.11'
      # The tests start an engine of their own, which takes root.
      - run: sudo env "PATH=$PATH" CI=true make test
