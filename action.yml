name: sandtrail
description: Record a command, report what it changed and where it connected, and fail if it did harm.

inputs:
  run:
    description: The command to record, as a bash script.
    required: true
  fail-on:
    description: Fail if there is a finding of at least this severity (low, medium or high), or "never".
    default: medium
  name:
    description: The name of the sandbox and of its artifact. It must differ between the steps of one workflow run.
    default: sandtrail
  baseline:
    description: A baseline file. Anything that is not in it is a finding.
    default: ""
  inference:
    description: Set this to true to record model requests too.
    default: "false"
  working-directory:
    description: The folder in which the command runs.
    default: .
  binary:
    description: The path of a sandtrail binary. If this is empty, sandtrail is built from this action's source.
    default: ""

outputs:
  folder:
    description: The folder that holds trail.db and report.html.
    value: ${{ steps.install.outputs.folder }}

# Inputs reach the scripts only as variables, so that none can become code.
runs:
  using: composite
  steps:
    - id: install
      shell: bash
      env:
        INPUT_BINARY: ${{ inputs.binary }}
      run: bash "$GITHUB_ACTION_PATH/deploy/action/install.sh"
    - shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        FOLDER: ${{ steps.install.outputs.folder }}
        INPUT_RUN: ${{ inputs.run }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_NAME: ${{ inputs.name }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_INFERENCE: ${{ inputs.inference }}
      run: bash "$GITHUB_ACTION_PATH/deploy/action/record.sh"
    - if: ${{ always() && steps.install.outputs.folder != '' }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.name }}
        path: |
          ${{ steps.install.outputs.folder }}/trail.db
          ${{ steps.install.outputs.folder }}/report.html
