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

  # These two start billing, so they are off until the repository variable HANDLERKIT_DEPLOY names the handlers to
  # deploy, separated by spaces. Each needs [stages.staging]. Add the secrets that the manifests name to both `env`s.
  stage:
    if: >-
      vars.HANDLERKIT_DEPLOY != '' && github.event_name == 'pull_request'
      && github.event.pull_request.head.repo.full_name == github.repository && github.actor != 'dependabot[bot]'
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 90
    environment: staging  # A pull request's code runs with this token, so give the environment required reviewers.
    concurrency: handlerkit-staging
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the tool
        run: python -m pip install .
      - name: Open a Hub pull request, and deploy it to staging
        env:
          HANDLERS: ${{ vars.HANDLERKIT_DEPLOY }}
          HF_TOKEN: ${{ secrets.HF_STAGING_TOKEN }}
        shell: bash
        run: |
          for name in $HANDLERS; do
            pushed=$(handlerkit push "$name" --pr)
            echo "$pushed"
            if [[ $pushed =~ /discussions/([0-9]+)$ ]]; then  # Otherwise this handler has not changed.
              handlerkit deploy "$name" --stage staging --revision "refs/pr/${BASH_REMATCH[1]}" --yes
            fi
          done

  promote:
    if: vars.HANDLERKIT_DEPLOY != '' && github.event_name == 'push'
    needs: push
    runs-on: ubuntu-latest
    timeout-minutes: 120
    environment: production
    concurrency: handlerkit-staging  # No pull request may take staging between the two deploys.
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the tool
        run: python -m pip install .
      - name: Prove main on staging, and promote it
        env:
          HANDLERS: ${{ vars.HANDLERKIT_DEPLOY }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        shell: bash
        run: |
          for name in $HANDLERS; do
            handlerkit deploy "$name" --stage staging --yes  # It may be running a pull request that is still open.
            handlerkit deploy "$name" --from-stage staging --yes
          done
