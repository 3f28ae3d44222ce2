name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  environments:
    name: List the tox environments
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        env:
          # The other releases of the frameworks run weekly and on request.
          LABELS: first rest ${{ contains(fromJSON('["schedule", "workflow_dispatch"]'), github.event_name) && 'releases' || '' }}
        run: |
          read -ra labels <<<"$LABELS"
          names=$(pipx run tox list --no-desc -m "${labels[@]}" | jq --raw-input --slurp --compact-output 'split("\n") - [""]')
          echo "names=$names" >>"$GITHUB_OUTPUT"

  tox:
    name: ${{ matrix.environment }}
    needs: environments
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        environment: ${{ fromJSON(needs.environments.outputs.names) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one is the default. The core's tests take the oldest and the newest.
          python-version: |
            3.10
            3.14
            3.11
      - name: Let py-spy read the stacks of the tests' jobs
        run: sudo sysctl kernel.yama.ptrace_scope=0
      - run: ./dev test -e "$ENVIRONMENT"
        env:
          ENVIRONMENT: ${{ matrix.environment }}
