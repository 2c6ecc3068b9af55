name: taktio
description: Run a taktio workflow on a task or an issue, and open a pull request with the result.
branding: {icon: repeat, color: blue}

inputs:
  task:
    description: What to do. It reaches taktio as data, so text from an issue or a comment cannot run as script.
    default: ""
  issue:
    description: The number of an issue to take the task from.
    default: ""
  workflow:
    description: A workflow's name, or its file.
    default: default
  provider:
    description: claude, codex, openai, anthropic, command or mock. Give its key in the step's `env`.
    default: ""
  model:
    description: The provider's name for the model.
    default: ""
  branch:
    description: The branch to commit on. By default, a new one under taktio/.
    default: ""
  auto-pr:
    description: Whether to open a pull request.
    default: "true"
  draft:
    description: Whether the pull request is a draft.
    default: "false"
  skip-git:
    description: Whether only to run, with no branch, commit, push or pull request.
    default: "false"
  max-cost:
    description: The most that the run may spend, in dollars.
    default: ""
  working-directory:
    description: The project's folder.
    default: .
  github-token:
    description: For gh, to read the issue and open the pull request.
    default: ${{ github.token }}

outputs:
  run-id:
    description: The run's id.
    value: ${{ steps.run.outputs.run-id }}
  status:
    description: completed, failed or waiting.
    value: ${{ steps.run.outputs.status }}
  branch:
    description: The branch that was pushed.
    value: ${{ steps.run.outputs.branch }}
  pull-request:
    description: The address of the pull request.
    value: ${{ steps.run.outputs.pull-request }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.13"
        update-environment: false

    - name: Install taktio
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/taktio"
        "$RUNNER_TEMP/taktio/bin/pip" install --quiet "${GITHUB_ACTION_PATH}[mcp]"

    # No expression stands in a script: each input comes through the environment.
    - id: run
      name: Run the workflow
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GH_TOKEN: ${{ inputs.github-token }}
        INPUT_TASK: ${{ inputs.task }}
        INPUT_ISSUE: ${{ inputs.issue }}
        INPUT_WORKFLOW: ${{ inputs.workflow }}
        INPUT_PROVIDER: ${{ inputs.provider }}
        INPUT_MODEL: ${{ inputs.model }}
        INPUT_BRANCH: ${{ inputs.branch }}
        INPUT_AUTO_PR: ${{ inputs.auto-pr }}
        INPUT_DRAFT: ${{ inputs.draft }}
        INPUT_SKIP_GIT: ${{ inputs.skip-git }}
        INPUT_MAX_COST: ${{ inputs.max-cost }}
      run: |
        options=(--pipeline --json --task=- "--workflow=$INPUT_WORKFLOW")
        [[ -z $INPUT_ISSUE ]] || options+=("--issue=$INPUT_ISSUE")
        [[ -z $INPUT_PROVIDER ]] || options+=("--provider=$INPUT_PROVIDER")
        [[ -z $INPUT_MODEL ]] || options+=("--model=$INPUT_MODEL")
        [[ -z $INPUT_BRANCH ]] || options+=("--branch=$INPUT_BRANCH")
        [[ -z $INPUT_MAX_COST ]] || options+=("--max-cost=$INPUT_MAX_COST")
        if [[ $INPUT_SKIP_GIT == true ]]; then
          options+=(--skip-git)
        elif [[ $INPUT_AUTO_PR == true ]]; then
          options+=(--auto-pr)
          [[ $INPUT_DRAFT != true ]] || options+=(--draft)
        else
          options+=(--no-auto-pr)
        fi

        # The log will hold what models say, which must not pass for commands to the runner.
        pause="taktio-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')"
        echo "::stop-commands::$pause"
        result="$RUNNER_TEMP/taktio-result.json"
        code=0
        "$RUNNER_TEMP/taktio/bin/taktio" "${options[@]}" <<<"$INPUT_TASK" 2>&1 >"$result" || code=$?
        echo "::$pause::"

        "$RUNNER_TEMP/taktio/bin/python" -I - "$result" >>"$GITHUB_OUTPUT" <<'PYTHON'
        import json, pathlib, sys

        result = json.loads(pathlib.Path(sys.argv[1]).read_text() or '{"status": "failed"}')
        for key in ("run_id", "status", "branch", "pull_request"):
            print(f"{key.replace('_', '-')}={''.join((result.get(key) or '').split())}")
        PYTHON
        exit "$code"
