name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # the install test clones the checkout
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15" # for the install test
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/cache@v6
        with:
          path: ~/.cache/uda_nb/data
          key: data-1
      - run: bash .ci/run
