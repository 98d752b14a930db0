name: Handlers

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

# Runs on main wait their turn, so that an older commit is never pushed over a newer one.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # A pull request's code runs here, so it gets no token that can write. This one is optional.
      HF_TOKEN: ${{ secrets.HF_READ_TOKEN }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # The tests run the released commit.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Lint
        run: make lint
      - name: Test
        run: make test
      # The real models need the maintainer's token and repos. They are checked before a push.
      - name: Check
        run: .venv/bin/handlerkit check --demo
      - name: Show what a push would change
        if: github.event_name == 'pull_request'
        run: .venv/bin/python scripts/push.py --dry-run --no-check

  push:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 15
    env:
      HAS_TOKEN: ${{ secrets.HF_TOKEN != '' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the tool
        run: python -m pip install .
      - name: Push
        if: env.HAS_TOKEN == 'true'
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: python scripts/push.py --create
