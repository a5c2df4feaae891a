#!/bin/bash
# Records the command and writes its reports. It then fails as the command or the gate did.
set -euo pipefail

options=("--name=$INPUT_NAME" "--trail=$FOLDER/trail.db" --require-kernel)
if [ "$INPUT_FAIL_ON" != never ]; then options+=("--fail-on=$INPUT_FAIL_ON"); fi
if [ -n "$INPUT_BASELINE" ]; then options+=("--baseline=$INPUT_BASELINE"); fi
if [ "$INPUT_INFERENCE" = true ]; then options+=(--inference); fi

status=0
"$FOLDER/sandtrail" run "${options[@]}" -- bash -e -o pipefail -c "$INPUT_RUN" || status=$?

if [ -s "$FOLDER/trail.db" ]; then
    "$FOLDER/sandtrail" report "$FOLDER/trail.db" --format markdown >> "$GITHUB_STEP_SUMMARY"
    "$FOLDER/sandtrail" report "$FOLDER/trail.db" --output "$FOLDER/report.html"
fi
exit "$status"
