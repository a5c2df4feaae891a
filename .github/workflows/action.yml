name: Action

on: workflow_dispatch

permissions:
  contents: read

jobs:
  record:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - id: record
        uses: ./
        with:
          run: git status
          fail-on: high
      - env:
          FOLDER: ${{ steps.record.outputs.folder }}
        run: test -s "$FOLDER/report.html"
