#!/bin/bash
# Makes the step's folder, and puts sandtrail in it.
set -euo pipefail

folder=$(mktemp -d "$RUNNER_TEMP/sandtrail.XXXXXX")
if [ -n "$INPUT_BINARY" ]; then
    install -- "$INPUT_BINARY" "$folder/sandtrail"
else
    # A later step of the same job finds it installed.
    root=$RUNNER_TEMP/sandtrail-build
    cargo install --locked --path "$GITHUB_ACTION_PATH/agent" --root "$root" --target-dir "$root/target"
    install "$root/bin/sandtrail" "$folder/sandtrail"
fi
echo "folder=$folder" >> "$GITHUB_OUTPUT"
